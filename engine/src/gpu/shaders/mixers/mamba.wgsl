// What the Mamba-2 kernels share. `Mamba` in model/mixers/mamba.rs gives the arithmetic.
//
// A row of `projected` has z, then x, B and C, then dt. A state is [STATE, inner].

struct Settings {
    base: Recurrent,
    heads: u32,
    head_size: u32,
    groups: u32,
    least_step: f32,
    greatest_step: f32,
    epsilon: f32,
    // Places in `constants`.
    step_biases: u32,
    decays: u32,
    skips: u32,
    gain: u32,
}

fn inner() -> u32 {
    return settings.heads * settings.head_size;
}
