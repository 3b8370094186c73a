// A workgroup turns one row's LOGITS into its weights, and mixes its streams into a block's input.

@group(0) @binding(2) var<storage, read> logits: array<f32>;
// The scales, then the bias.
@group(0) @binding(3) var<storage, read> constants: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

fn logit(row: u32, factor: f32, index: u32) -> f32 {
    let own = logits[row * ((LOGITS + 31u) / 32u * 32u) + index];
    return own * factor * constants[index] + constants[LOGITS + index];
}

fn write_weights(row: u32, factor: f32) {
    let epsilon = bitcast<f32>(EPSILON_BITS);
    var carry: array<array<f32, STREAMS>, STREAMS>;
    for (var i = 0u; i < STREAMS; i++) { // unrolled
        weights[row * WEIGHTS_PITCH + i] = 2.0 * sigmoid(logit(row, factor, STREAMS + i));
        var largest = LOWEST;
        for (var j = 0u; j < STREAMS; j++) { // unrolled
            carry[i][j] = logit(row, factor, (2u + i) * STREAMS + j);
            largest = max(largest, carry[i][j]);
        }
        var total = 0.0;
        for (var j = 0u; j < STREAMS; j++) { // unrolled
            carry[i][j] = exp(carry[i][j] - largest);
            total += carry[i][j];
        }
        for (var j = 0u; j < STREAMS; j++) { // unrolled
            carry[i][j] = carry[i][j] / total + epsilon;
        }
    }
    for (var round = 0u; round < ROUNDS; round++) {
        for (var i = 0u; i < STREAMS; i++) { // unrolled
            var sum = epsilon;
            for (var j = 0u; j < STREAMS; j++) { // unrolled
                sum += carry[i][j];
            }
            let scale = select(1.0, 1.0 / sum, round > 0u);
            for (var j = 0u; j < STREAMS; j++) { // unrolled
                carry[i][j] *= scale;
            }
        }
        for (var j = 0u; j < STREAMS; j++) { // unrolled
            var sum = epsilon;
            for (var i = 0u; i < STREAMS; i++) { // unrolled
                sum += carry[i][j];
            }
            let scale = 1.0 / sum;
            for (var i = 0u; i < STREAMS; i++) { // unrolled
                carry[i][j] *= scale;
            }
        }
    }
    for (var i = 0u; i < STREAMS; i++) { // unrolled
        for (var j = 0u; j < STREAMS; j++) { // unrolled
            weights[row * WEIGHTS_PITCH + (1u + i) * STREAMS + j] = carry[i][j];
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    var squares = 0.0;
    for (var i = thread; i < HIDDEN; i += THREADS) {
        for (var s = 0u; s < STREAMS; s++) { // unrolled
            squares += streams[stream_at(row, s, i)] * streams[stream_at(row, s, i)];
        }
    }
    let all = reduce(thread, vec4f(squares), false).x;
    let factor = norm_factor(all, WIDTH, bitcast<f32>(NORM_EPSILON_BITS));
    var shares: array<f32, STREAMS>;
    for (var s = 0u; s < STREAMS; s++) { // unrolled
        shares[s] = sigmoid(logit(row, factor, s)) + bitcast<f32>(EPSILON_BITS);
    }
    for (var i = thread; i < HIDDEN_PITCH; i += THREADS) {
        var sum = 0.0;
        for (var s = 0u; s < STREAMS; s++) { // unrolled
            sum += shares[s] * streams[stream_at(row, s, min(i, HIDDEN - 1u))];
        }
        output[row * HIDDEN_PITCH + i] = select(0.0, sum, i < HIDDEN);
    }
    if LOGITS > STREAMS && thread == 0u {
        write_weights(row, factor);
    }
}
