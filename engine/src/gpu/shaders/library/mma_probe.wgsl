// One `mma`, whose result shows whether the driver lays matrices out as `mma.wgsl` says.

// For each thread: `a`, `b` and `c`.
@group(0) @binding(0) var<storage, read> operands: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> results: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let at = 3u * thread;
    results[thread] = mma(thread, operands[at], operands[at + 1u].xy, bitcast<vec4f>(operands[at + 2u]));
}
