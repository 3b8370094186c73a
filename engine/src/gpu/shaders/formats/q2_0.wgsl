// An f16 scale, then two bits for each of 64 weights, less 1.

fn q2_0_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0].x = plane_word(block, 0u, 2u * part);
    packed[0].y = plane_word(block, 0u, 2u * part + 1u);
    packed[0].z = rest(block, 0u);
    return packed;
}

// Spreads sixteen pairs of bits over sixteen bytes.
fn q2_0_spread(word: u32) -> vec4u {
    let fours = (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
    let twos = fours | (fours << vec4u(12u));
    return (twos | (twos << vec4u(6u))) & (LOW_BITS * 3u);
}

fn q2_0_decode(packed: Packed, part: u32) -> Chunk {
    let scale = vec2f(low_half(packed[0].z));
    return centred(q2_0_spread(packed[0].x), q2_0_spread(packed[0].y), scale, 1.0);
}
