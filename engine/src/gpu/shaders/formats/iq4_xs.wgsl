// An f16 multiplier, the top bits and then the nibbles of eight scales, then parts as in IQ4_NL.

fn iq4_xs_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, part);
    packed[1].x = rest(block, 0u);
    packed[1].y = rest(block, 4u);
    return packed;
}

fn iq4_xs_decode(packed: Packed, part: u32) -> Chunk {
    let nibble = (packed[1].y >> (part * 4u)) & 15u;
    let top = (packed[1].x >> (16u + part * 2u)) & 3u;
    let scale = low_half(packed[1].x) * (f32(nibble | (top << 4u)) - 32.0);
    let second = nonlinear_levels(packed[0] >> vec4u(4u));
    return centred(nonlinear_levels(packed[0]), second, vec2f(scale), 128.0);
}
