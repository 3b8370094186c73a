// Normalises and rotates the heads that lie from column FIRST on. Each is padded in `output`.

@group(0) @binding(5) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let row = group.y;
    for (var i = thread; i < SIZE; i += THREADS) {
        head[i] = input_at(row, FIRST + group.x * SIZE + i);
    }
    normalize_head(thread);
    for (var i = thread; i < PITCH; i += THREADS) {
        output[(row * groups.x + group.x) * PITCH + i] = turned(position_of(row), i);
    }
}
