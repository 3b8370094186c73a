// An f16, then for each part a word of indices and one of signs under a scale.

fn iq2_xxs_fetch(block: Block, part: u32) -> Packed {
    var packed = points_of_eight(IQ2_XXS_GRID, fields(block_word(block, 2u * part), 8u));
    packed[2].x = block_word(block, 2u * part + 1u);
    packed[2].y = rest(block, 0u);
    return packed;
}

fn iq2_xxs_decode(packed: Packed, part: u32) -> Chunk {
    let signs = with_parity(fields(packed[2].x, 7u));
    return signed_points(packed, signs, low_half(packed[2].y) / 8.0, vec2u(packed[2].x >> 28u));
}
