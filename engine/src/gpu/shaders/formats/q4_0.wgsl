// An f16 scale, then 16 bytes: their low nibbles, then their high ones, less 8.

fn q4_0_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1].x = rest(block, 0u);
    return packed;
}

fn q4_0_decode(packed: Packed, part: u32) -> Chunk {
    let scale = vec2f(low_half(packed[1].x));
    return with_bits(centred(packed[0], packed[0], scale, 8.0), vec2u(0u, 4u), 15u);
}
