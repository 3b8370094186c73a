// A workgroup computes some bands of the intermediate values of one route. When GATED, its lines
// are pairs of a gate row and an up row.

@group(0) @binding(5) var<storage, read> routes: array<Route>;

const BANDS = LINES >> GATED;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let slot = group.y;
    let expert = routes[slot].expert;
    let gate = expert_matrix(expert, GATE);
    let up = expert_matrix(expert, UP);
    if group.x * BANDS * BAND >= up.rows {
        return;
    }
    let row = group.x * BANDS * BAND + thread % BAND;
    var lines: Lines;
    var biases = vec4f();
    for (var i = 0u; i < LINES; i++) { // unrolled
        lines[i] = Line(up, row + i % BANDS * BAND);
        if i >= BANDS {
            lines[i].matrix = gate;
        }
        biases[i] = terms_of(lines[i]).x;
    }
    let token = slot / product.routes_per_token;
    let values = sum_lanes(thread, multiply(lines, token, thread / BAND, LANES)) + biases;
    if thread < BAND {
        for (var i = 0u; i < BANDS; i++) {
            let gated = gated_product(values[i + BANDS * GATED], values[i]);
            emit(slot, row + i * BAND, select(relu_squared(values[i]), gated, GATED == 1u));
        }
    }
}
