// An f16, nine bits of index and seven signs for each point, then two scales for each part.

fn iq2_xs_fetch(block: Block, part: u32) -> Packed {
    let words = vec2u(block_word(block, 2u * part), block_word(block, 2u * part + 1u));
    let codes = words.xxyy >> vec4u(0u, 16u, 0u, 16u);
    var packed = points_of_eight(IQ2_XS_GRID, codes & vec4u(511u));
    packed[2] = codes;
    packed[3].x = rest(block, 0u);
    packed[3].y = rest(block, 2u + part);
    return packed;
}

fn iq2_xs_decode(packed: Packed, part: u32) -> Chunk {
    let signs = with_parity((packed[2] >> vec4u(9u)) & vec4u(127u));
    return signed_points(packed, signs, low_half(packed[3].x) / 8.0, fields(packed[3].y, 4u).xy);
}
