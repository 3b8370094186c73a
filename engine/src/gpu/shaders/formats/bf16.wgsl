fn bf16_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    for (var i = 0u; i < 4u; i++) { // unrolled
        packed[i] = plane(block, i);
    }
    return packed;
}

fn bf16_decode(packed: Packed, part: u32) -> Chunk {
    var values: Floats;
    for (var i = 0u; i < 4u; i++) { // unrolled
        let even = bitcast<vec4f>(packed[i] << vec4u(16u));
        let odd = bitcast<vec4f>(packed[i] & vec4u(0xffff0000u));
        values[2u * i] = vec4f(even.x, odd.x, even.y, odd.y);
        values[2u * i + 1u] = vec4f(even.z, odd.z, even.w, odd.w);
    }
    return of_floats(values);
}
