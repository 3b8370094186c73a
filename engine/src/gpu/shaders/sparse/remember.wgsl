// Copies the first WIDTH floats of each span's last LENGTH rows to its ring, which starts at FIRST.

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y;
    let span = span_of(row);
    if id.x < WIDTH / 4u && row + LENGTH >= span.end_row {
        let ring = span.state + (FIRST + position_of(row) % LENGTH * WIDTH) / 4u;
        states[ring + id.x] = input[row * (step.stride / 4u) + id.x];
    }
}
