// A workgroup computes LINES bands of outputs for one token.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.y * LINES * BAND + thread % BAND;
    let first = dense_line(row);
    var lines: Lines;
    for (var i = 0u; i < LINES; i++) { // unrolled
        lines[i] = Line(first.matrix, first.row + i * BAND);
    }
    let source = dense_source(group.x, row, BY_HEADS == 1u);
    let values = finish(thread, lines, multiply(thread, lines, source, thread / BAND, LANES));
    if thread < BAND {
        for (var i = 0u; i < LINES; i++) { // unrolled
            emit(group.x, row + i * BAND, values[i]);
        }
    }
}
