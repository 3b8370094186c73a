fn f16_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    for (var i = 0u; i < 4u; i++) { // unrolled
        packed[i] = plane(block, i);
    }
    return packed;
}

fn f16_decode(packed: Packed, part: u32) -> Chunk {
    var values: Floats;
    for (var i = 0u; i < 4u; i++) { // unrolled
        values[2u * i] = from_halves(packed[i].xy);
        values[2u * i + 1u] = from_halves(packed[i].zw);
    }
    return of_floats(values);
}
