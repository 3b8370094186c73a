// An f16 scale, a fifth bit for each value, then nibbles as in Q4_0. Values are less 16.

fn q5_0_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1] = vec4u(rest(block, 0u), rest(block, 2u), rest(block, 4u), 0u);
    return packed;
}

fn q5_0_decode(packed: Packed, part: u32) -> Chunk {
    let first = (packed[0] & NIBBLES) | (spread(packed[1].y) << vec4u(4u));
    let second = ((packed[0] >> vec4u(4u)) & NIBBLES) | (spread(packed[1].z) << vec4u(4u));
    return centred(first, second, vec2f(low_half(packed[1].x)), 16.0);
}
