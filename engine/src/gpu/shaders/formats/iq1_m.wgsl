// Eight words of indices, a nibble of high bits and a sign for each, then four times four 3-bit
// scales under a nibble of the f16.

fn iq1_m_fetch(block: Block, part: u32) -> Packed {
    let nibbles = fields(block_word(block, 8u + part / 2u) >> (part % 2u * 16u), 4u);
    let indices = fields(block_word(block, part), 8u) | ((nibbles & vec4u(7u)) << vec4u(8u));
    var packed = points_of_eight(IQ1_GRID, indices);
    packed[2] = nibbles;
    packed[3].x = rest(block, 0u);
    packed[3].y = rest(block, 4u);
    return packed;
}

fn iq1_m_decode(packed: Packed, part: u32) -> Chunk {
    let scales = packed[3].xy;
    let pairs = ((scales >> vec2u(12u)) & vec2u(15u)) | ((scales >> vec2u(24u)) & vec2u(0xf0u));
    let own = select(scales.y, scales.x, part < 4u) >> (part / 2u % 2u * 16u + part % 2u * 6u);
    let scale = low_half(pairs.x | (pairs.y << 8u)) / 8.0 * vec2f(2u * fields(own, 3u).xy + 1u);
    // In eighths, plus 9.
    let shifts = select(LOW_BITS * 2u, vec4u(), packed[2] > vec4u(7u));
    return centred(packed[0] * 8u + shifts.xxyy, packed[1] * 8u + shifts.zzww, scale, 9.0);
}
