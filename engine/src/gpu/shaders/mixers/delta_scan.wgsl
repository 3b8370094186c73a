// A thread takes one column of one head's state through one span, with the column in registers.
//
// A key is QUADS vectors of four. The workgroup fetches the operands of CHUNK rows at once, so that
// it waits for memory once a chunk. With PER_CHANNEL, each value of a key has its own decay.

const KEY_SIZE = 4u * QUADS;
const DECAY_QUADS = 1u + PER_CHANNEL * (QUADS - 1u);

// For each row of the chunk, its query and then its key.
var<workgroup> operands: array<vec4f, CHUNK * 2u * QUADS>;
var<workgroup> factors: array<f32, CHUNK * 2u>;
var<workgroup> decays: array<vec4f, CHUNK * DECAY_QUADS>;
var<workgroup> strengths: array<f32, CHUNK>;
var<workgroup> values: array<f32, CHUNK * THREADS>;

fn decay(row: u32, index: u32) -> f32 {
    let a = projected[row * settings.base.stride + settings.steps + index];
    let step = a + constants[settings.step_biases + index];
    let rate = constants[settings.decays + index];
    return exp(select(rate * softplus(step), settings.floor * sigmoid(-rate * step), FLOORED == 1u));
}

fn fetch(thread: u32, head: u32, column: u32, first_row: u32, rows: u32) {
    let key_width = settings.key_heads * KEY_SIZE;
    let query = head / settings.run % settings.key_heads * KEY_SIZE;
    for (var i = thread; i < rows * 2u * QUADS; i += THREADS) {
        let row = first_row + i / (2u * QUADS);
        let at = row * settings.base.channels + i / QUADS % 2u * key_width + query + i % QUADS * 4u;
        operands[i] = vec4f(convolved[at], convolved[at + 1u], convolved[at + 2u], convolved[at + 3u]);
    }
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
    if thread < rows {
        let rates = (first_row + thread) * settings.base.stride + settings.strengths;
        strengths[thread] = sigmoid(projected[rates + head]);
    }
    for (var t = 0u; t < CHUNK; t++) { // unrolled
        let row = first_row + min(t, rows - 1u);
        values[t * THREADS + thread] = convolved[row * settings.base.channels + 2u * key_width + column];
    }
    workgroupBarrier();
    if thread < 2u * rows {
        var squares = vec4f();
        for (var n = 0u; n < QUADS; n++) {
            // Threads start at different places, which spreads them over the memory's banks.
            let four = operands[thread * QUADS + (n + thread) % QUADS];
            squares += four * four;
        }
        let scale = select(1.0, f32(KEY_SIZE), thread % 2u == 0u);
        factors[thread] = inverseSqrt((sum4(squares) + settings.length_epsilon) * scale);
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
    let inner = settings.heads * settings.head_size;
    let is_inside = group.x * THREADS + thread < settings.head_size;
    let column = head * settings.head_size + min(group.x * THREADS + thread, settings.head_size - 1u);
    var state: array<vec4f, QUADS>;
    if span.continues && is_inside {
        for (var n = 0u; n < QUADS; n++) { // unrolled
            for (var j = 0u; j < 4u; j++) { // unrolled
                state[n][j] = states[span.state + (4u * n + j) * inner + column];
            }
        }
    }
    for (var first_row = span.first_row; first_row < span.end_row; first_row += CHUNK) {
        let rows = min(CHUNK, span.end_row - first_row);
        fetch(thread, head, column, first_row, rows);
        for (var t = 0u; t < rows; t++) {
            let query = 2u * t * QUADS;
            let key = query + QUADS;
            var recalled = vec4f();
            for (var n = 0u; n < QUADS; n++) { // unrolled
                state[n] *= decays[t * DECAY_QUADS + n * PER_CHANNEL];
                recalled += state[n] * operands[key + n];
            }
            let key_factor = factors[2u * t + 1u];
            let error = values[t * THREADS + thread] - sum4(recalled) * key_factor;
            let update = strengths[t] * error * key_factor;
            var y = vec4f();
            for (var n = 0u; n < QUADS; n++) { // unrolled
                state[n] += operands[key + n] * update;
                y += state[n] * operands[query + n];
            }
            if is_inside {
                output[(first_row + t) * settings.base.output_stride + column] = sum4(y) * factors[2u * t];
            }
        }
        workgroupBarrier();
    }
    if is_inside {
        for (var n = 0u; n < QUADS; n++) { // unrolled
            for (var j = 0u; j < 4u; j++) { // unrolled
                states[span.state + (4u * n + j) * inner + column] = state[n][j];
            }
        }
    }
}
