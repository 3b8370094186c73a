// Types and small functions that every kernel may use.

const LOWEST = -3.0e38;

struct Route {
    expert: u32,
    weight: f32,
}

// Eight values as f16, in order.
fn to_halves(first: vec4f, second: vec4f) -> vec4u {
    return vec4u(
        pack2x16float(first.xy), pack2x16float(first.zw),
        pack2x16float(second.xy), pack2x16float(second.zw),
    );
}

fn from_halves(words: vec2u) -> vec4f {
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

// The power of two that brings `largest` just under 2^15. Values scaled by it neither overflow
// f16 nor sink into its subnormals.
fn half_scale(largest: f32) -> f32 {
    let exponent = clamp(bitcast<u32>(largest) >> 23u, 27u, 254u);
    return bitcast<f32>((268u - exponent) << 23u);
}

// The exact reciprocal of a power of two.
fn undo(scale: f32) -> f32 {
    return bitcast<f32>(0x7f000000u - bitcast<u32>(scale));
}

fn sum4(v: vec4f) -> f32 {
    return (v.x + v.y) + (v.z + v.w);
}

fn max4(v: vec4f) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    // A GPU's logarithm is coarse near 1, where the series is exact enough.
    let series = small * (1.0 - small * (0.5 - small / 3.0));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.02);
}

// What RMS normalisation multiplies by.
fn norm_factor(squares: f32, count: u32, epsilon: f32) -> f32 {
    return inverseSqrt(squares / f32(count) + epsilon);
}
