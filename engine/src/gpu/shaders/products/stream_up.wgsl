// A workgroup computes some bands of the intermediate values of one route. When GATED, its lines
// are pairs of an up row and a gate row. A `routes_*` file says whose they are, in `expert_of`,
// and may have work for one more workgroup.

const BANDS = LINES >> GATED;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let slot = group.y;
    if group.x * BANDS * BAND >= product.output_stride {
        keep_routes(thread, slot);
        return;
    }
    let expert = expert_of(thread, slot);
    let gate = expert_matrix(expert, GATE);
    let up = expert_matrix(expert, UP);
    if group.x * BANDS * BAND >= up.rows {
        return;
    }
    let row = group.x * BANDS * BAND + thread % BAND;
    var lines: Lines;
    for (var i = 0u; i < LINES; i++) { // unrolled
        lines[i] = Line(up, row + i % BANDS * BAND);
        if i >= BANDS {
            lines[i].matrix = gate;
        }
    }
    let token = slot / product.routes_per_token;
    let values = finish(thread, lines, multiply(thread, lines, token, thread / BAND, LANES));
    if thread < BAND {
        for (var i = 0u; i < BANDS; i++) {
            let gated = gated_product(values[i + BANDS * GATED], values[i]);
            emit(slot, row + i * BAND, select(relu_squared(values[i]), gated, GATED == 1u));
        }
    }
}
