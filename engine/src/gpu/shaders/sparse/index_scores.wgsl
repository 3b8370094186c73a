// A thread scores one entry for one row. If WEIGHTED, the heads' weights are at column WEIGHTS.

// HEADS heads of QUADS vectors for each row.
@group(0) @binding(5) var<storage, read> queries: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> scores: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = step.first_row + id.y;
    let entries = (position_of(row) + 1u) / RATIO;
    if entries <= BUDGET || id.x >= entries {
        return;
    }
    let key = entry_place(row, id.x, RATIO, QUADS);
    var score = 0.0;
    for (var first = 0u; first < HEADS; first += TOGETHER) {
        var dots: array<f32, TOGETHER>;
        for (var h = 0u; h < TOGETHER; h++) { // unrolled
            dots[h] = 0.0;
        }
        for (var i = 0u; i < QUADS; i += 8u) {
            for (var j = 0u; j < 8u; j++) { // unrolled
                let four = from_halves(pages[key + i + j]);
                for (var h = 0u; h < TOGETHER; h++) { // unrolled
                    dots[h] += dot(four, queries[(row * HEADS + first + h) * QUADS + i + j]);
                }
            }
        }
        for (var h = 0u; h < TOGETHER; h++) { // unrolled
            let weight = input_at(row, WEIGHTED * (WEIGHTS + first + h));
            score += max(dots[h], 0.0) * select(1.0, weight, WEIGHTED == 1u);
        }
    }
    scores[id.y * step.score_stride + id.x] = score;
}
