// As Q4_0, but each nibble picks one of sixteen levels.

fn iq4_nl_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1].x = rest(block, 0u);
    return packed;
}

fn iq4_nl_decode(packed: Packed, part: u32) -> Chunk {
    let second = nonlinear_levels(packed[0] >> vec4u(4u));
    return centred(nonlinear_levels(packed[0]), second, vec2f(low_half(packed[1].x)), 128.0);
}
