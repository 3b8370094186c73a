// A workgroup adds `v` to one stream of one row, and gives the convolution its input.
// `NgramEmbedding` has the equations.
//
// A row of `input` has the keys and then the value. `constants` has the gains of the keys, of the
// streams and of the convolution.

@group(0) @binding(5) var<storage, read_write> streams: array<f32>;
@group(0) @binding(6) var<storage, read_write> output: array<f32>;

const WIDTH = STREAMS * HIDDEN;
const PITCH = (WIDTH + 31u) / 32u * 32u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.y;
    let first = group.x * HIDDEN;
    var sums = vec4f();
    for (var i = thread; i < HIDDEN; i += THREADS) {
        let key = input_at(row, first + i);
        let stream = streams[row * PITCH + first + i];
        let value = input_at(row, PITCH + i);
        let gains = constants[first + i] * constants[WIDTH + first + i];
        sums += vec4f(key * key, stream * stream, value * value, key * stream * gains);
    }
    sums = reduce(thread, sums, false);
    let factors = norm_factor(sums.x, HIDDEN, bitcast<f32>(KEY_EPSILON_BITS))
        * norm_factor(sums.y, HIDDEN, bitcast<f32>(STREAM_EPSILON_BITS));
    let agreement = sums.w * factors / sqrt(f32(HIDDEN));
    let gate = sigmoid(sign(agreement) * sqrt(max(abs(agreement), bitcast<f32>(LEAST_BITS))));
    let factor = norm_factor(sums.z * gate * gate, HIDDEN, bitcast<f32>(EPSILON_BITS));
    for (var i = thread; i < HIDDEN; i += THREADS) {
        let gated = gate * input_at(row, PITCH + i);
        streams[row * PITCH + first + i] += gated;
        output[row * PITCH + first + i] = gated * factor * constants[2u * WIDTH + first + i];
    }
}
