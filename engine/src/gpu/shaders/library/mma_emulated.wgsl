// `mma.wgsl` through workgroup memory, so that tests can run its kernels on any adapter. All warps
// must call it together.

var<workgroup> mma_lefts: array<vec4u, THREADS>;
var<workgroup> mma_rights: array<vec2u, THREADS>;

fn mma(thread: u32, a: vec4u, b: vec2u, c: vec4f) -> vec4f {
    workgroupBarrier();
    mma_lefts[thread] = a;
    mma_rights[thread] = b;
    workgroupBarrier();
    var sum = c;
    for (var i = 0u; i < 8u; i++) {
        let left = mma_lefts[thread / 4u * 4u + i % 4u];
        let right = from_halves(mma_rights[thread / 32u * 32u + thread % 4u * 8u + i]);
        let rows = vec2f(dot(from_halves(left.xz), right), dot(from_halves(left.yw), right));
        sum += rows.xxyy * select(vec4f(0.0, 1.0, 0.0, 1.0), vec4f(1.0, 0.0, 1.0, 0.0), i < 4u);
    }
    return sum;
}

var<workgroup> mma_packed: array<array<vec4u, 8>, 32>;

fn packed_from(thread: u32, other: u32, own: array<vec4u, 8>) -> array<vec4u, 8> {
    var packed: array<vec4u, 8>;
    for (var warp = 0u; warp < THREADS / 32u; warp++) {
        workgroupBarrier();
        if thread / 32u == warp {
            mma_packed[thread % 32u] = own;
        }
        workgroupBarrier();
        if thread / 32u == warp {
            packed = mma_packed[other];
        }
    }
    return packed;
}
