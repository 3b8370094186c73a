// Two f16 multipliers and eight 6-bit scales and minima, then 32 bytes for each pair of parts.

fn q4_k_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 1u + part / 2u * 2u);
    packed[1] = plane(block, 2u + part / 2u * 2u);
    packed[2] = plane(block, 0u);
    return packed;
}

fn q4_k_decode(packed: Packed, part: u32) -> Chunk {
    let terms = k_scales(packed[2], part);
    return with_bits(affine(packed[0], packed[1], terms.xx, terms.yy), vec2u(part % 2u * 4u), 15u);
}
