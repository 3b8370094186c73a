// A workgroup normalises one stream of one row. Each thread holds TURNS of its values, so that it
// waits for memory only once.

@group(0) @binding(2) var<storage, read> gain: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = stream_at(group.y, group.x, 0u);
    var squares = 0.0;
    var gained: array<f32, TURNS>;
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let i = turn * THREADS + thread;
        let value = streams[first + min(i, HIDDEN - 1u)];
        gained[turn] = value * gain[group.x * HIDDEN + min(i, HIDDEN - 1u)];
        squares += select(0.0, value * value, i < HIDDEN);
    }
    let all = reduce(thread, vec4f(squares), false).x;
    let factor = norm_factor(all, HIDDEN, bitcast<f32>(EPSILON_BITS));
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let i = turn * THREADS + thread;
        if i < HIDDEN {
            output[group.y * PITCH + group.x * HIDDEN + i] = gained[turn] * factor;
        }
    }
    if group.x == 0u && WIDTH + thread < PITCH {
        output[group.y * PITCH + WIDTH + thread] = 0.0;
    }
}
