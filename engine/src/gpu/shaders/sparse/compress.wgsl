// A workgroup whose row ends an entry pools and stores it. `Compressor` has the equations.
//
// A row of `input` starts with the values and, if GATED, the gates, each padded. The ring holds the
// same. The gain and then the bias of any TOKEN_NORM are at TOKEN_GAIN in `constants`.

const WIDTH = (1u + OVERLAPS) * SIZE;
const GATES = (WIDTH + 31u) / 32u * 32u;
const REACH = (1u + OVERLAPS) * RATIO;

// The mean of a token's values, and the factor that follows it.
fn token_statistics(thread: u32, place: u32) -> vec2f {
    var sum = 0.0;
    for (var i = thread; i < SIZE; i += THREADS) {
        sum += recent_value(place, i);
    }
    let mean = reduce(thread, vec4f(sum), false).x / f32(SIZE);
    var squares = 0.0;
    for (var i = thread; i < SIZE; i += THREADS) {
        let centred = recent_value(place, i) - mean;
        squares += centred * centred;
    }
    let all = reduce(thread, vec4f(squares), false).x;
    return vec2f(mean, norm_factor(all, SIZE, bitcast<f32>(TOKEN_EPSILON_BITS)));
}

// The cache stays finite, so that what is masked later counts for nothing.
fn finite_halves(four: vec4f) -> vec2u {
    let is_number = (bitcast<vec4u>(four) & vec4u(0x7fffffffu)) <= vec4u(0x7f800000u);
    let kept = select(vec4f(), clamp(four, vec4f(-LARGEST_HALF), vec4f(LARGEST_HALF)), is_number);
    return vec2u(pack2x16float(kept.xy), pack2x16float(kept.zw));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let end = position_of(row) + 1u;
    if end % RATIO != 0u {
        return;
    }
    let span = span_of(row);
    // A thread has a running softmax for each of up to four values.
    let columns = min(thread + vec4u(0u, 1u, 2u, 3u) * THREADS, vec4u(SIZE - 1u));
    var largest = vec4f(LOWEST);
    var sums = vec4f();
    var totals = vec4f();
    for (var position = end - min(end, REACH); position < end; position++) {
        let place = recent_place(span, position, 0u, REACH - 1u, (1u + GATED) * GATES);
        var statistics = vec2f();
        if TOKEN_NORM == 1u {
            statistics = token_statistics(thread, place);
        }
        let half = OVERLAPS * u32(position + RATIO >= end) * SIZE;
        var values = vec4f();
        var gates = vec4f();
        for (var j = 0u; j < OWN; j++) { // unrolled
            let column = half + columns[j];
            values[j] = recent_value(place, column);
            if TOKEN_NORM == 1u {
                let gain = constants[TOKEN_GAIN + column] * statistics.y;
                values[j] = (values[j] - statistics.x) * gain + constants[TOKEN_GAIN + SIZE + column];
            }
            if GATED == 1u {
                let bias = constants[POSITION_BIAS + position % RATIO * WIDTH + column];
                gates[j] = recent_value(place, GATES + column) + bias;
            }
        }
        let raised = max(largest, gates);
        let shrink = exp(max(largest - raised, vec4f(-100.0)));
        let weights = exp(gates - raised);
        sums = sums * shrink + weights * values;
        totals = totals * shrink + weights;
        largest = raised;
    }
    for (var j = 0u; j < OWN; j++) { // unrolled
        if thread + j * THREADS < SIZE {
            head[thread + j * THREADS] = sums[j] / totals[j];
        }
    }
    normalize_head(thread);
    if thread < PITCH / 4u {
        var four = vec4f();
        for (var j = 0u; j < 4u; j++) { // unrolled
            four[j] = turned(end - RATIO, thread * 4u + j);
        }
        pages[entry_place(row, end / RATIO - 1u, RATIO, PITCH / 4u) + thread] = finite_halves(four);
    }
}
