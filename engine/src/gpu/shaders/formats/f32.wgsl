fn f32_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    for (var i = 0u; i < 8u; i++) { // unrolled
        packed[i] = plane(block, i);
    }
    return packed;
}

fn f32_decode(packed: Packed, part: u32) -> Chunk {
    var values: Floats;
    for (var i = 0u; i < 8u; i++) { // unrolled
        values[i] = bitcast<vec4f>(packed[i]);
    }
    return of_floats(values);
}
