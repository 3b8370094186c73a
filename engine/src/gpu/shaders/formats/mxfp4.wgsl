// An 8-bit exponent, then 4-bit floats ordered as in Q4_0.

fn mxfp4_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 0u);
    packed[1].x = rest(block, 0u);
    return packed;
}

fn mxfp4_decode(packed: Packed, part: u32) -> Chunk {
    let exponent = packed[1].x & 255u;
    let half_of_power = select((exponent - 1u) << 23u, 0x00200000u << exponent, exponent < 2u);
    let second = float4_doubled(packed[0] >> vec4u(4u));
    return centred(float4_doubled(packed[0]), second, vec2f(bitcast<f32>(half_of_power)), 15.0);
}
