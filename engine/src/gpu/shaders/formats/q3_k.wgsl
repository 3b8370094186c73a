// 32 bytes of third bits, 64 bytes of 2-bit values, sixteen 6-bit scales, then an f16 multiplier.

fn q3_k_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 2u + part / 4u * 2u);
    packed[1] = plane(block, 3u + part / 4u * 2u);
    packed[2] = plane(block, 0u);
    packed[3] = plane(block, 1u);
    packed[4].x = rest(block, part % 4u * 2u);
    packed[4].y = rest(block, 8u + part % 2u * 2u);
    packed[4].z = rest(block, 12u);
    return packed;
}

fn q3_k_decode(packed: Packed, part: u32) -> Chunk {
    var runs: array<vec4u, 2>;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let low = (packed[i] >> vec4u(part % 4u * 2u)) & (LOW_BITS * 3u);
        runs[i] = low | (((packed[i + 2u] >> vec4u(part)) & LOW_BITS) << vec4u(2u));
    }
    let nibbles = (vec2u(packed[4].x >> (part / 4u * 4u)) >> vec2u(0u, 8u)) & vec2u(15u);
    let tops = (vec2u(packed[4].y >> (part / 2u * 2u)) >> vec2u(0u, 8u)) & vec2u(3u);
    let scales = vec2f(nibbles | (tops << vec2u(4u))) - 32.0;
    return centred(runs[0], runs[1], scales * low_half(packed[4].z), 4.0);
}
