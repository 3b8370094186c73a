// What the kernels of recurrent mixers share. Each kind adds its own `Settings`, whose `base` is
// a `Recurrent`.

// The outputs of the mixer's projections, side by side.
@group(0) @binding(0) var<storage, read> projected: array<f32>;
@group(0) @binding(1) var<storage, read> batch: array<u32>;
// The convolution's taps, then its biases, then the kind's own.
@group(0) @binding(2) var<storage, read> constants: array<f32>;
// Per slot: the kind's state, then the convolution's inputs as [PAST, channels].
@group(0) @binding(3) var<storage, read_write> states: array<f32>;
// Per row: the convolution's output.
@group(0) @binding(4) var<storage, read_write> convolved: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

struct Recurrent {
    channels: u32,
    // Where the convolution's input starts in a row of `projected`.
    first_channel: u32,
    stride: u32,
    output_stride: u32,
    // The place of the spans in `batch`.
    spans: u32,
    slot_size: u32,
    // The slots that `states` holds.
    first_slot: u32,
    slots: u32,
}

var<immediate> settings: Settings;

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
    let at = settings.base.spans + index * 3u;
    let first_row = batch[at];
    let position = batch[first_row * 2u];
    let slot = batch[at + 2u] - settings.base.first_slot;
    let held = slot < settings.base.slots;
    return Span(first_row, batch[at + 1u], slot * settings.base.slot_size, position > 0u, held);
}
