// An f16 scale and offset, then nibbles as in Q4_0.

fn q4_1_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1].x = rest(block, 0u);
    return packed;
}

fn q4_1_decode(packed: Packed, part: u32) -> Chunk {
    let terms = unpack2x16float(packed[1].x);
    return with_bits(affine(packed[0], packed[0], terms.xx, terms.yy), vec2u(0u, 4u), 15u);
}
