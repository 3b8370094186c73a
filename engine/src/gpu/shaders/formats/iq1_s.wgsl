// An f16, eight words of indices, then half a word for each part: high bits, a scale and a sign.

fn iq1_s_fetch(block: Block, part: u32) -> Packed {
    let own = block_word(block, 8u + part / 2u) >> (part % 2u * 16u);
    var packed = points_of_eight(IQ1_GRID, joined(block_word(block, part), own, 3u));
    packed[2].x = own;
    packed[2].y = rest(block, 0u);
    return packed;
}

fn iq1_s_decode(packed: Packed, part: u32) -> Chunk {
    let scale = low_half(packed[2].y) * f32(((packed[2].x >> 11u) & 14u) + 1u);
    let zero = select(0.875, 1.125, (packed[2].x & 0x8000u) != 0u);
    return centred(packed[0], packed[1], vec2f(scale), zero);
}
