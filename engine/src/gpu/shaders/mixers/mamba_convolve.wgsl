// A thread takes one channel through one span.

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let channel = id.x;
    let span = span_at(id.y);
    if channel >= mamba.channels || !span.held {
        return;
    }
    let past = span.state + mamba.slot_size - PAST * mamba.channels + channel;
    var window: array<f32, PAST + 1u>;
    for (var i = 0u; i < PAST; i++) { // unrolled
        window[i] = select(0.0, states[past + i * mamba.channels], span.continues);
    }
    let taps = channel * (PAST + 1u);
    for (var row = span.first_row; row < span.end_row; row++) {
        window[PAST] = projected[row * mamba.stride + inner() + channel];
        var sum = constants[mamba.biases + channel] + constants[taps + PAST] * window[PAST];
        for (var i = 0u; i < PAST; i++) { // unrolled
            sum += constants[taps + i] * window[i];
            window[i] = window[i + 1u];
        }
        convolved[row * mamba.channels + channel] = sum * sigmoid(sum);
    }
    for (var i = 0u; i < PAST; i++) { // unrolled
        states[past + i * mamba.channels] = window[i];
    }
}
