// An f16, then words: eight of indices, eight of signs, two of high bits and two of scales.

fn iq2_s_fetch(block: Block, part: u32) -> Packed {
    let high = block_word(block, 16u + part / 4u) >> (part % 4u * 8u);
    var packed = points_of_eight(IQ2_S_GRID, joined(block_word(block, part), high, 2u));
    packed[2].x = block_word(block, 8u + part);
    packed[2].y = block_word(block, 18u + part / 4u);
    packed[2].z = rest(block, 0u);
    return packed;
}

fn iq2_s_decode(packed: Packed, part: u32) -> Chunk {
    let steps = fields(packed[2].y >> (part % 4u * 8u), 4u).xy;
    return signed_points(packed, packed[2].x, low_half(packed[2].z) / 8.0, steps);
}
