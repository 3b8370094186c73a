// A tile's arithmetic on any adapter. A thread has four lines and every fourth token.

alias Sums = array<vec4f, ROUNDS * 4u>;

// Operands and then results, so that 16 KiB is enough.
var<workgroup> tile: array<vec4u, max(STAGED, ROUND * RESULT_PITCH)>;

fn put(at: u32, eight: vec4u) {
    tile[at] = eight;
}

fn spilled(at: u32, index: u32) -> f32 {
    return bitcast<f32>(tile[at][index]);
}

fn staged(at: u32) -> array<vec4f, 2> {
    let eight = tile[at];
    return array(from_halves(eight.xy), from_halves(eight.zw));
}

fn multiply(sums: ptr<function, Sums>, thread: u32) {
    for (var k = 0u; k < STEP; k++) {
        var w: array<mat4x4f, 2>;
        for (var i = 0u; i < 4u; i++) { // unrolled
            let eight = staged((thread / 4u * 4u + i) * PITCH + k);
            w[0][i] = eight[0];
            w[1][i] = eight[1];
        }
        for (var round = 0u; round < ROUNDS; round++) { // unrolled
            for (var i = 0u; i < 4u; i++) { // unrolled
                let x = staged(STAGED_TOKENS + (round * 16u + i * 4u + thread % 4u) * PITCH + k);
                (*sums)[round * 4u + i] += x[0] * w[0] + x[1] * w[1];
            }
        }
    }
}

fn spill(sums: ptr<function, Sums>, thread: u32, round: u32) {
    for (var i = 0u; i < 4u; i++) { // unrolled
        let at = (i * 4u + thread % 4u) * RESULT_PITCH + thread / 4u;
        tile[at] = bitcast<vec4u>((*sums)[round * 4u + i]);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    start(group, thread, thread);
}
