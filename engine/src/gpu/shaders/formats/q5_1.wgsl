// An f16 scale and offset, then bits and nibbles as in Q5_0.

fn q5_1_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1] = vec4u(rest(block, 0u), rest(block, 4u), rest(block, 6u), 0u);
    return packed;
}

fn q5_1_decode(packed: Packed, part: u32) -> Chunk {
    let first = (packed[0] & NIBBLES) | (spread(packed[1].y) << vec4u(4u));
    let second = ((packed[0] >> vec4u(4u)) & NIBBLES) | (spread(packed[1].z) << vec4u(4u));
    let terms = unpack2x16float(packed[1].x);
    return affine(first, second, terms.xx, terms.yy);
}
