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
    let shift = vec4u(part % 4u * 2u);
    let first = (packed[0] >> shift) & (LOW_BITS * 3u);
    let second = (packed[1] >> shift) & (LOW_BITS * 3u);
    let scales = vec2u(packed[2].x >> (part % 2u * 16u)) >> vec2u(0u, 8u);
    let multipliers = unpack2x16float(packed[2].y);
    let minima = vec2f((scales >> vec2u(4u)) & vec2u(15u)) * multipliers.y;
    return affine(first, second, vec2f(scales & vec2u(15u)) * multipliers.x, -minima);
}
