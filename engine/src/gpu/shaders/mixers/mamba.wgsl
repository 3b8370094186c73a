// What the Mamba-2 kernels share. `Mamba` in model/mixers/mamba.rs gives the arithmetic.

// Per row: z, then x, B and C before the convolution, then dt.
@group(0) @binding(0) var<storage, read> projected: array<f32>;
@group(0) @binding(1) var<storage, read> batch: array<u32>;
@group(0) @binding(2) var<storage, read> constants: array<f32>;
// Per slot: the state as [STATE, inner], then the convolution's inputs as [PAST, channels].
@group(0) @binding(3) var<storage, read_write> states: array<f32>;
// Per row: x, B and C after the convolution.
@group(0) @binding(4) var<storage, read_write> convolved: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

struct Mamba {
    heads: u32,
    head_size: u32,
    groups: u32,
    channels: u32,
    slot_size: u32,
    stride: u32,
    output_stride: u32,
    least_step: f32,
    greatest_step: f32,
    epsilon: f32,
    // Places in `constants`, which starts with the convolution's taps.
    biases: u32,
    step_biases: u32,
    decays: u32,
    skips: u32,
    gain: u32,
    // The place of the spans in `batch`.
    spans: u32,
    // The slots that `states` holds.
    first_slot: u32,
    slots: u32,
}

var<immediate> mamba: Mamba;

struct Span {
    first_row: u32,
    end_row: u32,
    // Where its slot starts in `states`.
    state: u32,
    continues: bool,
    // Whether `states` holds its slot. If not, another run of the kernel takes it.
    held: bool,
}

fn span_at(index: u32) -> Span {
    let at = mamba.spans + index * 3u;
    let first_row = batch[at];
    let position = batch[first_row * 2u];
    let slot = batch[at + 2u] - mamba.first_slot;
    let held = slot < mamba.slots;
    return Span(first_row, batch[at + 1u], slot * mamba.slot_size, position > 0u, held);
}

fn inner() -> u32 {
    return mamba.heads * mamba.head_size;
}
