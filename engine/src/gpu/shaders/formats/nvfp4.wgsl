// Four 8-bit scales, then for each of them two words of 4-bit floats.

fn nvfp4_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, part);
    packed[1].x = rest(block, 2u * part);
    return packed;
}

fn nvfp4_decode(packed: Packed, part: u32) -> Chunk {
    return nvfp4_values(packed[0], packed[1].x, 1.0);
}
