// An f32 scale, then 128 floats of 8 bits.

fn fp8_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 2u * part);
    packed[1] = plane(block, 2u * part + 1u);
    packed[2].x = rest(block, 0u);
    return packed;
}

fn fp8_decode(packed: Packed, part: u32) -> Chunk {
    let scale = bitcast<f32>(packed[2].x);
    var values: Floats;
    for (var i = 0u; i < 4u; i++) { // unrolled
        values[i] = e4m3(packed[0][i]) * scale;
        values[i + 4u] = e4m3(packed[1][i]) * scale;
    }
    return of_floats(values);
}
