// Reading the formats whose weights are points of a grid. A fetch looks its points up, and leaves
// their levels in the first two vectors: a byte for each weight, 1 too large.

// Two points of eight weights.
fn two_points(grid: u32, indices: vec2u) -> vec4u {
    let at = grid + 2u * indices;
    return vec4u(grids[at.x], grids[at.x + 1u], grids[at.y], grids[at.y + 1u]);
}

fn points_of_eight(grid: u32, indices: vec4u) -> Packed {
    var packed: Packed;
    packed[0] = two_points(grid, indices.xy);
    packed[1] = two_points(grid, indices.zw);
    return packed;
}

fn points_of_four(grid: u32, indices: vec4u) -> vec4u {
    let at = grid + indices;
    return vec4u(grids[at.x], grids[at.y], grids[at.z], grids[at.w]);
}

// The lowest four fields of `width` bits.
fn fields(word: u32, width: u32) -> vec4u {
    return (vec4u(word) >> (vec4u(0u, 1u, 2u, 3u) * width)) & vec4u((1u << width) - 1u);
}

// Four indices from their low bytes, and `width` more bits of each.
fn joined(low: u32, high: u32, width: u32) -> vec4u {
    return fields(low, 8u) | (fields(high, width) << vec4u(8u));
}

// A chunk's 32 signs from seven of each group of eight: an even number of them is negative.
fn with_parity(sevens: vec4u) -> u32 {
    let eights = (sevens | ((countOneBits(sevens) & vec4u(1u)) << vec4u(7u))) << vec4u(0u, 8u, 16u, 24u);
    return eights.x | eights.y | eights.z | eights.w;
}

// 64 plus each weight of half a chunk.
fn with_signs(levels: vec4u, signs: u32) -> vec4u {
    let negative = spread(signs);
    return ((levels + LOW_BITS * 63u) ^ (negative * 127u)) + negative;
}

// Each half's scale is `unit` times the odd number that its steps stand for.
fn signed_points(packed: Packed, signs: u32, unit: f32, steps: vec2u) -> Chunk {
    let scales = unit * vec2f(2u * steps + 1u);
    return centred(with_signs(packed[0], signs), with_signs(packed[1], signs >> 16u), scales, 64.0);
}
