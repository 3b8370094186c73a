// A thread takes one value of one head through one span, with its STATE values in registers, and
// gates the result.

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let column = id.x;
    let span = span_at(id.y);
    if column >= inner() || !span.held {
        return;
    }
    let head = column / settings.head_size;
    let group = head / (settings.heads / settings.groups);
    var state: array<f32, STATE>;
    if span.continues {
        for (var n = 0u; n < STATE; n++) { // unrolled
            state[n] = states[span.state + n * inner() + column];
        }
    }
    for (var row = span.first_row; row < span.end_row; row++) {
        let steps = row * settings.base.stride + inner() + settings.base.channels;
        let raw_step = projected[steps + head];
        let soft_step = softplus(raw_step + constants[settings.step_biases + head]);
        let step = clamp(soft_step, settings.least_step, settings.greatest_step);
        let kept = exp(step * constants[settings.decays + head]);
        let x = convolved[row * settings.base.channels + column];
        let b = row * settings.base.channels + inner() + group * STATE;
        let c = b + settings.groups * STATE;
        var y = constants[settings.skips + head] * x;
        for (var n = 0u; n < STATE; n++) { // unrolled
            state[n] = kept * state[n] + step * x * convolved[b + n];
            y += state[n] * convolved[c + n];
        }
        let z = projected[row * settings.base.stride + column];
        output[row * settings.base.output_stride + column] = y * z * sigmoid(z);
    }
    for (var n = 0u; n < STATE; n++) { // unrolled
        states[span.state + n * inner() + column] = state[n];
    }
}
