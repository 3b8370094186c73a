// A TEAM of threads takes one column of one head's state through one span, with the column in
// registers: OWN vectors of four each.
//
// A key is QUADS such vectors. The workgroup fetches the operands of CHUNK rows at once, so that it
// waits for memory once a chunk. With PER_CHANNEL, each value of a key has its own decay.

const COLUMNS = THREADS / TEAM;
const KEY_SIZE = 4u * QUADS;
const DECAY_QUADS = 1u + PER_CHANNEL * (QUADS - 1u);

// For each row of the chunk, its query and then its key.
var<workgroup> operands: array<vec4f, CHUNK * 2u * QUADS>;
// For each row: what its query and key are multiplied by, their product, and its strength.
var<workgroup> terms: array<vec4f, CHUNK>;
var<workgroup> decays: array<vec4f, CHUNK * DECAY_QUADS>;
var<workgroup> values: array<f32, CHUNK * COLUMNS>;

fn decay(row: u32, index: u32) -> f32 {
    let a = projected[row * settings.base.stride + settings.steps + index];
    let step = a + constants[settings.step_biases + index];
    let rate = constants[settings.decays + index];
    return exp(select(rate * softplus(step), settings.floor * sigmoid(-rate * step), FLOORED == 1u));
}

fn team_sum(own: vec2f) -> vec2f {
    var sum = own;
    for (var mask = 1u; mask < TEAM; mask *= 2u) {
        sum += bitcast<vec2f>(vec2u(swap(bitcast<u32>(sum.x), mask), swap(bitcast<u32>(sum.y), mask)));
    }
    return sum;
}

fn fetch(thread: u32, head: u32, column: u32, first_row: u32, rows: u32) {
    let key_width = settings.key_heads * KEY_SIZE;
    let query = head / settings.run % settings.key_heads * KEY_SIZE;
    // Loops of a fixed length let a compiler start all their loads at once.
    for (var done = 0u; done < CHUNK * 2u * QUADS; done += THREADS) {
        let i = min(done + thread, CHUNK * 2u * QUADS - 1u);
        let row = first_row + min(i / (2u * QUADS), rows - 1u);
        let at = row * settings.base.channels + i / QUADS % 2u * key_width + query + i % QUADS * 4u;
        operands[i] = vec4f(convolved[at], convolved[at + 1u], convolved[at + 2u], convolved[at + 3u]);
    }
    for (var done = 0u; done < CHUNK; done += TEAM) {
        let t = min(done + thread % TEAM, CHUNK - 1u);
        let row = first_row + min(t, rows - 1u);
        values[t * COLUMNS + thread / TEAM] = convolved[row * settings.base.channels + 2u * key_width + column];
    }
    let own = min(thread / TEAM, rows - 1u);
    let rate = projected[(first_row + own) * settings.base.stride + settings.strengths + head];
    for (var i = thread; i < rows * DECAY_QUADS; i += THREADS) {
        let row = first_row + i / DECAY_QUADS;
        if PER_CHANNEL == 1u {
            for (var j = 0u; j < 4u; j++) { // unrolled
                decays[i][j] = decay(row, head * KEY_SIZE + i % DECAY_QUADS * 4u + j);
            }
        } else {
            decays[i] = vec4f(decay(row, head));
        }
    }
    workgroupBarrier();
    var squares = vec2f();
    var product = 0.0;
    for (var n = 0u; n < OWN; n++) {
        let at = 2u * own * QUADS + n * TEAM + thread % TEAM;
        squares += vec2f(dot(operands[at], operands[at]), dot(operands[at + QUADS], operands[at + QUADS]));
        product += dot(operands[at], operands[at + QUADS]);
    }
    let factors = inverseSqrt((team_sum(squares) + settings.length_epsilon) * vec2f(f32(KEY_SIZE), 1.0));
    product = team_sum(vec2f(product)).x;
    if thread % TEAM == 0u && thread / TEAM < rows {
        terms[own] = vec4f(factors, product, sigmoid(rate));
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let span = span_at(group.z);
    if !span.held {
        return;
    }
    let head = group.y;
    let member = thread % TEAM;
    let inner = settings.heads * settings.head_size;
    let place = group.x * COLUMNS + thread / TEAM;
    let column = head * settings.head_size + min(place, settings.head_size - 1u);
    let start = span.state + 4u * member * inner + column;
    var state: array<vec4f, OWN>;
    if span.continues && place < settings.head_size {
        for (var n = 0u; n < OWN; n++) { // unrolled
            for (var j = 0u; j < 4u; j++) { // unrolled
                state[n][j] = states[start + (4u * n * TEAM + j) * inner];
            }
        }
    }
    for (var first_row = span.first_row; first_row < span.end_row; first_row += CHUNK) {
        let rows = min(CHUNK, span.end_row - first_row);
        fetch(thread, head, column, first_row, rows);
        for (var t = 0u; t < rows; t++) {
            let query = 2u * t * QUADS + member;
            let key = query + QUADS;
            var recalled = vec4f();
            var answered = vec4f();
            for (var n = 0u; n < OWN; n++) { // unrolled
                state[n] *= decays[t * DECAY_QUADS + (n * TEAM + member) * PER_CHANNEL];
                recalled += state[n] * operands[key + n * TEAM];
                answered += state[n] * operands[query + n * TEAM];
            }
            let sums = team_sum(vec2f(sum4(recalled), sum4(answered)));
            let own = terms[t];
            let update = own.w * (values[t * COLUMNS + thread / TEAM] - sums.x * own.y) * own.y;
            for (var n = 0u; n < OWN; n++) { // unrolled
                state[n] += operands[key + n * TEAM] * update;
            }
            if member == 0u && place < settings.head_size {
                // The query has met the state before its update, so the update's part is added.
                output[(first_row + t) * settings.base.output_stride + column] = (sums.y + update * own.z) * own.x;
            }
        }
        workgroupBarrier();
    }
    if place < settings.head_size {
        for (var n = 0u; n < OWN; n++) { // unrolled
            for (var j = 0u; j < 4u; j++) { // unrolled
                states[start + (4u * n * TEAM + j) * inner] = state[n][j];
            }
        }
    }
}
