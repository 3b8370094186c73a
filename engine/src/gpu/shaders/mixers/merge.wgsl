// Joins the shares of one head's attention, as `attend.wgsl` left them. There are at most THREADS.

@group(0) @binding(0) var<storage, read> partials: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

struct Merge {
    shares: u32,
    head_size: u32,
    padded_size: u32,
    output_stride: u32,
}

var<immediate> merge: Merge;
var<workgroup> factors: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let pitch = merge.padded_size + 2u;
    let first = (group.y * groups.x + group.x) * merge.shares * pitch;
    var own = vec2f(LOWEST, 0.0);
    if thread < merge.shares {
        let at = first + thread * pitch + merge.padded_size;
        own = vec2f(partials[at], partials[at + 1u]);
    }
    let factor = exp(max(own.x - reduce(thread, own.xxxx, true).x, -100.0));
    factors[thread] = factor;
    let total = reduce(thread, vec4f(own.y * factor), false).x;
    for (var i = thread; i < merge.head_size; i += THREADS) {
        var sum = 0.0;
        for (var share = 0u; share < merge.shares; share += 8u) {
            for (var j = 0u; j < 8u; j++) { // unrolled
                let value = partials[first + min(share + j, merge.shares - 1u) * pitch + i];
                sum += select(0.0, factors[share + j] * value, share + j < merge.shares);
            }
        }
        output[group.y * merge.output_stride + group.x * merge.head_size + i] = sum / total;
    }
}
