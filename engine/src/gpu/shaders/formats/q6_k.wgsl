// 128 bytes of nibbles, 64 of top bits, sixteen signed scales, then an f16 multiplier.

fn q6_k_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    let nibbles = part / 4u * 4u + part % 2u * 2u;
    packed[0] = plane(block, nibbles);
    packed[1] = plane(block, nibbles + 1u);
    packed[2] = plane(block, 8u + part / 4u * 2u);
    packed[3] = plane(block, 9u + part / 4u * 2u);
    packed[4].x = plane_word(block, 12u, part / 2u);
    packed[4].y = rest(block, 0u);
    return packed;
}

fn q6_k_decode(packed: Packed, part: u32) -> Chunk {
    var runs: array<vec4u, 2>;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let low = (packed[i] >> vec4u(part / 2u % 2u * 4u)) & NIBBLES;
        let top = (packed[i + 2u] >> vec4u(part % 4u * 2u)) & (LOW_BITS * 3u);
        runs[i] = low | (top << vec4u(4u));
    }
    let scales = vec2f(bitcast<vec2i>(vec2u(packed[4].x >> (part % 2u * 16u)) << vec2u(24u, 16u)) >> vec2u(24u));
    return centred(runs[0], runs[1], scales * low_half(packed[4].y), 32.0);
}
