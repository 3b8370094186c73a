// A causal convolution and SiLU. A thread takes one channel through ROWS rows of one span. The
// first of them also reads and writes the inputs that the state keeps.

struct Settings {
    base: Recurrent,
}

fn input(row: u32, channel: u32) -> f32 {
    return projected[row * settings.base.stride + settings.base.first_channel + channel];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let channel = id.x;
    let span = span_at(id.y);
    let first_row = span.first_row + id.z * ROWS;
    if channel >= settings.base.channels || !span.held || first_row >= span.end_row {
        return;
    }
    let past = span.state + settings.base.slot_size - PAST * settings.base.channels + channel;
    var window: array<f32, PAST + 1u>;
    for (var i = 0u; i < PAST; i++) { // unrolled
        if id.z > 0u {
            window[i] = input(first_row - PAST + i, channel);
        } else if span.continues {
            window[i] = states[past + i * settings.base.channels];
        }
    }
    let taps = channel * (PAST + 1u);
    let bias = constants[settings.base.channels * (PAST + 1u) + channel];
    for (var row = first_row; row < min(first_row + ROWS, span.end_row); row++) {
        window[PAST] = input(row, channel);
        var sum = bias + constants[taps + PAST] * window[PAST];
        for (var i = 0u; i < PAST; i++) { // unrolled
            sum += constants[taps + i] * window[i];
            window[i] = window[i + 1u];
        }
        convolved[row * settings.base.channels + channel] = sum * sigmoid(sum);
    }
    if id.z > 0u {
        return;
    }
    for (var i = 0u; i < PAST; i++) { // unrolled
        if first_row + ROWS < span.end_row {
            window[i] = input(span.end_row - PAST + i, channel);
        }
        states[past + i * settings.base.channels] = window[i];
    }
}
