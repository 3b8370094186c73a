// What the delta rule's kernels share. `DeltaRule` in model/mixers/delta.rs gives the arithmetic.
//
// A row of `projected` has the gate, b and a. A state is [key_size, inner].

struct Settings {
    base: Recurrent,
    heads: u32,
    head_size: u32,
    key_heads: u32,
    run: u32,
    // The places of the gate, b and a in a row of `projected`.
    gates: u32,
    strengths: u32,
    steps: u32,
    floor: f32,
    length_epsilon: f32,
    epsilon: f32,
    // Places in `constants`.
    step_biases: u32,
    decays: u32,
    gain: u32,
}
