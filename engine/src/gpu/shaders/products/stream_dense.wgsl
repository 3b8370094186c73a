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
    let earlier = earlier_outputs(thread, group.x, row);
    let sums = multiply(thread, lines, source, thread / BAND, LANES);
    emit_lines(thread, group.x, row, earlier, finish(thread, lines, sums));
}
