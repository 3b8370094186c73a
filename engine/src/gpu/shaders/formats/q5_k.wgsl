// As Q4_K, with 32 bytes of fifth bits before the nibbles.

fn q5_k_fetch(block: Block, part: u32) -> Packed {
    var packed: Packed;
    packed[0] = plane(block, 3u + part / 2u * 2u);
    packed[1] = plane(block, 4u + part / 2u * 2u);
    packed[2] = plane(block, 1u);
    packed[3] = plane(block, 2u);
    packed[4] = plane(block, 0u);
    return packed;
}

fn q5_k_decode(packed: Packed, part: u32) -> Chunk {
    var runs: array<vec4u, 2>;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let low = (packed[i] >> vec4u(part % 2u * 4u)) & NIBBLES;
        runs[i] = low | (((packed[i + 2u] >> vec4u(part)) & LOW_BITS) << vec4u(4u));
    }
    let terms = k_scales(packed[4], part);
    return affine(runs[0], runs[1], terms.xx, terms.yy);
}
