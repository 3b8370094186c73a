// An 8-bit exponent, then 4-bit floats ordered as in Q4_0.

fn mxfp4_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1].x = rest(block, 0u);
    return packed;
}

// Twice the float in each byte's low nibble, plus 15. Magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
fn mxfp4_doubled(codes: vec4u) -> vec4u {
    let above_four = codes & (((codes >> vec4u(2u)) & LOW_BITS) * 3u);
    let seven = above_four & (above_four >> vec4u(1u)) & LOW_BITS;
    let magnitude = (codes & (LOW_BITS * 7u)) + above_four + seven * 2u;
    let negative = ((codes >> vec4u(3u)) & LOW_BITS) * 15u;
    return (magnitude ^ negative) + (negative ^ NIBBLES);
}

fn mxfp4_decode(packed: Packed, part: u32) -> Chunk {
    let exponent = packed[1].x & 255u;
    let half_of_power = select((exponent - 1u) << 23u, 0x00200000u << exponent, exponent < 2u);
    let second = mxfp4_doubled(packed[0] >> vec4u(4u));
    return centred(mxfp4_doubled(packed[0]), second, vec2f(bitcast<f32>(half_of_power)), 15.0);
}
