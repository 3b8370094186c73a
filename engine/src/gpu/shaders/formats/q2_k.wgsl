// Sixteen bytes of a 4-bit scale and minimum, 64 bytes of 2-bit values, then two f16 multipliers.

fn q2_k_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 1u + part / 4u * 2u);
    packed[1] = plane(block, 2u + part / 4u * 2u);
    packed[2].x = plane_word(block, 0u, part / 2u);
    packed[2].y = rest(block, 0u);
    return packed;
}

fn q2_k_decode(packed: Packed, part: u32) -> Chunk {
    let scales = vec2u(packed[2].x >> (part % 2u * 16u)) >> vec2u(0u, 8u);
    let multipliers = unpack2x16float(packed[2].y);
    let minima = vec2f((scales >> vec2u(4u)) & vec2u(15u)) * multipliers.y;
    let chunk = affine(packed[0], packed[1], vec2f(scales & vec2u(15u)) * multipliers.x, -minima);
    return with_bits(chunk, vec2u(part % 4u * 2u), 3u);
}
