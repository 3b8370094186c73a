// `a * b + c` for matrices of 16 x 16, 16 x 8 and 16 x 8 that lie in the registers of a warp of 32
// threads, as in NVIDIA's instruction of that name. `a` and `b` are f16, two to a word.
//
// A warp is eight quads of four threads. Thread `t` of quad `q` holds:
//   of `a`, columns 2t and 2t + 1 of rows q and q + 8, then columns 2t + 8 and 2t + 9 of them;
//   of `b`, rows 2t and 2t + 1, then 2t + 8 and 2t + 9, of column q;
//   of `c`, columns 2t and 2t + 1 of row q, then of row q + 8.
// So the threads of a quad may take any values along the axis of the sum, if they take the same
// ones of both operands.

fn mma(thread: u32, a: vec4u, b: vec2u, c: vec4f) -> vec4f {
    // Vulkan counts the elements of `a` row by row.
    let first = bitcast<vec4h>(a.xz);
    let second = bitcast<vec4h>(a.yw);
    let right = bitcast<vec4h>(b);
    return multiply_fragments(
        first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w,
        right.x, right.y, right.z, right.w,
        c.x, c.y, c.z, c.w,
    );
}

// WGSL cannot reach the elements of a cooperative matrix, so `spirv.rs` writes this body.
fn multiply_fragments(
    a0: f16, a1: f16, a2: f16, a3: f16, a4: f16, a5: f16, a6: f16, a7: f16,
    b0: f16, b1: f16, b2: f16, b3: f16,
    c0: f32, c1: f32, c2: f32, c3: f32,
) -> vec4f {
    var asks_for_the_capability: coop_mat16x16<f32, C>;
    asks_for_the_capability = coop_mat16x16<f32, C>();
    return vec4f();
}

// What another thread of the warp has fetched. Compilers drop the words that nothing reads.
fn packed_from(thread: u32, other: u32, own: array<vec4u, 8>) -> array<vec4u, 8> {
    var packed: array<vec4u, 8>;
    for (var i = 0u; i < 8u; i++) { // unrolled
        for (var j = 0u; j < 4u; j++) { // unrolled
            packed[i][j] = subgroupShuffle(own[i][j], other);
        }
    }
    return packed;
}
