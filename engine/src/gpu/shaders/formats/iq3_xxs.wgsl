// An f16, sixteen words of indices, then for each part a word of signs under a scale.

fn iq3_xxs_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = points_of_four(IQ3_XXS_GRID, fields(block_word(block, 2u * part), 8u));
    packed[1] = points_of_four(IQ3_XXS_GRID, fields(block_word(block, 2u * part + 1u), 8u));
    packed[2].x = block_word(block, 16u + part);
    packed[2].y = rest(block, 0u);
    return packed;
}

fn iq3_xxs_decode(packed: Packed, part: u32) -> Chunk {
    let signs = with_parity(fields(packed[2].x, 7u));
    return signed_points(packed, signs, low_half(packed[2].y) / 4.0, vec2u(packed[2].x >> 28u));
}
