// Finds, once at load, the scale that fits each row of a bank to f16.

@group(0) @binding(1) var<storage, read_write> row_terms: array<vec2f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let line = Line(matrix_at(id.y), id.x);
    if line.row >= line.matrix.rows {
        return;
    }
    var largest = vec4f();
    for (var chunk = 0u; chunk < line.matrix.chunks; chunk++) {
        let values = decode(line, fetch(line, chunk), chunk, 1.0);
        for (var j = 0u; j < 8u; j++) { // unrolled
            largest = max(largest, abs(values[j]));
        }
    }
    row_terms[line.matrix.first_row + line.row].y = half_scale(max4(largest));
}
