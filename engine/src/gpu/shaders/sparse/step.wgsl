// What the kernels of indexers, compressed attention and n-gram embeddings share. A sequence's
// state holds rings of its latest rows: position `p` is row `p % length` of a ring.

// The kernel's rows, `step.stride` floats apart.
@group(0) @binding(0) var<storage, read> input: array<vec4f>;
// See `table.rs`.
@group(0) @binding(1) var<storage, read> batch: array<u32>;
@group(0) @binding(2) var<storage, read> constants: array<f32>;
// Entries as f16, each padded as a row is.
@group(0) @binding(3) var<storage, read_write> pages: array<vec2u>;
@group(0) @binding(4) var<storage, read_write> states: array<vec4f>;

struct Step {
    stride: u32,
    // The place of the spans in `batch`, and their number.
    spans: u32,
    span_count: u32,
    // The first page in `pages`, and the first slot in `states`.
    first_page: u32,
    first_slot: u32,
    // In vectors.
    slot_size: u32,
    // For the kernels that take a slab of the rows at a time.
    first_row: u32,
    score_stride: u32,
}

var<immediate> step: Step;

const PAGE = 32u;
const LARGEST_HALF = 65504.0;

struct Span {
    first_row: u32,
    end_row: u32,
    // The position of its first row.
    start: u32,
    // Where its slot starts in `states`.
    state: u32,
}

fn position_of(row: u32) -> u32 {
    return batch[row * 2u];
}

fn span_of(row: u32) -> Span {
    var low = 0u;
    var high = step.span_count - 1u;
    while low < high {
        let middle = (low + high) / 2u;
        if batch[step.spans + middle * 3u + 1u] <= row {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    let at = step.spans + low * 3u;
    let state = (batch[at + 2u] - step.first_slot) * step.slot_size;
    return Span(batch[at], batch[at + 1u], position_of(batch[at]), state);
}

fn input_at(row: u32, column: u32) -> f32 {
    return input[(row * step.stride + column) / 4u][column % 4u];
}

// Set in a place that lies in `states` rather than in `input`.
const IN_RING = 0x80000000u;

// Where the row at `position` starts. The ring has `length` rows of `width` floats from `first` on.
fn recent_place(span: Span, position: u32, first: u32, length: u32, width: u32) -> u32 {
    if position >= span.start {
        return (span.first_row + position - span.start) * (step.stride / 4u);
    }
    return IN_RING | (span.state + (first + position % max(length, 1u) * width) / 4u);
}

fn recent_four(place: u32, index: u32) -> vec4f {
    if (place & IN_RING) != 0u {
        return states[place - IN_RING + index];
    }
    return input[place + index];
}

fn recent_value(place: u32, column: u32) -> f32 {
    return recent_four(place, column / 4u)[column % 4u];
}

// Where an entry of `ratio` tokens and `quads` vectors starts in `pages`.
fn entry_place(row: u32, entry: u32, ratio: u32, quads: u32) -> u32 {
    let last = (entry + 1u) * ratio - 1u;
    let page = batch[batch[row * 2u + 1u] + last / PAGE] - step.first_page;
    return (page * ((PAGE + ratio - 1u) / ratio) + last % PAGE / ratio) * quads;
}
