// A workgroup normalises one stream of one row.

@group(0) @binding(2) var<storage, read> gain: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = stream_at(group.y, group.x, 0u);
    var squares = 0.0;
    for (var i = thread; i < HIDDEN; i += THREADS) {
        squares += streams[first + i] * streams[first + i];
    }
    let all = reduce(thread, vec4f(squares), false).x;
    let factor = norm_factor(all, HIDDEN, bitcast<f32>(EPSILON_BITS));
    for (var i = thread; i < HIDDEN; i += THREADS) {
        let column = group.x * HIDDEN + i;
        output[group.y * PITCH + column] = streams[first + i] * factor * gain[column];
    }
    if group.x == 0u && WIDTH + thread < PITCH {
        output[group.y * PITCH + WIDTH + thread] = 0.0;
    }
}
