// An f32 scale, then a block of NVFP4.

fn nvfp4_scaled_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, part);
    packed[1].x = rest(block, 4u + 2u * part);
    packed[1].y = rest(block, 0u);
    return packed;
}

fn nvfp4_scaled_decode(packed: Packed, part: u32) -> Chunk {
    return nvfp4_values(packed[0], packed[1].x, bitcast<f32>(packed[1].y));
}
