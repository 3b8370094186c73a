// An f16 scale, then 32 signed bytes.

fn q8_0_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1] = plane(block, 1u);
    packed[2].x = rest(block, 0u);
    return packed;
}

fn q8_0_decode(packed: Packed, part: u32) -> Chunk {
    let signs = vec4u(0x80808080u);
    return centred(packed[0] ^ signs, packed[1] ^ signs, vec2f(low_half(packed[2].x)), 128.0);
}
