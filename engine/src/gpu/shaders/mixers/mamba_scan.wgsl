// A thread takes one value of one head through one span, with its STATE values in registers, and
// gates the result.

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    // A GPU's logarithm is coarse near 1, where the series is exact enough.
    let series = small * (1.0 - small * (0.5 - small / 3.0));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.02);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let column = id.x;
    let span = span_at(id.y);
    if column >= inner() || !span.held {
        return;
    }
    let head = column / mamba.head_size;
    let group = head / (mamba.heads / mamba.groups);
    var state: array<f32, STATE>;
    if span.continues {
        for (var n = 0u; n < STATE; n++) { // unrolled
            state[n] = states[span.state + n * inner() + column];
        }
    }
    for (var row = span.first_row; row < span.end_row; row++) {
        let raw_step = projected[row * mamba.stride + inner() + mamba.channels + head];
        let soft_step = softplus(raw_step + constants[mamba.step_biases + head]);
        let step = clamp(soft_step, mamba.least_step, mamba.greatest_step);
        let kept = exp(step * constants[mamba.decays + head]);
        let x = convolved[row * mamba.channels + column];
        let b = row * mamba.channels + inner() + group * STATE;
        let c = b + mamba.groups * STATE;
        var y = constants[mamba.skips + head] * x;
        for (var n = 0u; n < STATE; n++) { // unrolled
            state[n] = kept * state[n] + step * x * convolved[b + n];
            y += state[n] * convolved[c + n];
        }
        let z = projected[row * mamba.stride + column];
        output[row * mamba.output_stride + column] = y * z * sigmoid(z);
    }
    for (var n = 0u; n < STATE; n++) { // unrolled
        states[span.state + n * inner() + column] = state[n];
    }
}
