// A causal convolution and SiLU. A thread takes one channel through one span.

struct Settings {
    base: Recurrent,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let channel = id.x;
    let span = span_at(id.y);
    if channel >= settings.base.channels || !span.held {
        return;
    }
    let past = span.state + settings.base.slot_size - PAST * settings.base.channels + channel;
    var window: array<f32, PAST + 1u>;
    for (var i = 0u; i < PAST; i++) { // unrolled
        window[i] = select(0.0, states[past + i * settings.base.channels], span.continues);
    }
    let taps = channel * (PAST + 1u);
    let bias = constants[settings.base.channels * (PAST + 1u) + channel];
    for (var row = span.first_row; row < span.end_row; row++) {
        window[PAST] = projected[row * settings.base.stride + settings.base.first_channel + channel];
        var sum = bias + constants[taps + PAST] * window[PAST];
        for (var i = 0u; i < PAST; i++) { // unrolled
            sum += constants[taps + i] * window[i];
            window[i] = window[i + 1u];
        }
        convolved[row * settings.base.channels + channel] = sum * sigmoid(sum);
    }
    for (var i = 0u; i < PAST; i++) { // unrolled
        states[past + i * settings.base.channels] = window[i];
    }
}
