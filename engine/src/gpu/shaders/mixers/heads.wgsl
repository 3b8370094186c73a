// What the attention kernels share: the KV cache, and the norm and rope of a head.
//
// The norms take QUERY_RUN and KEY_RUN values together, or 0 if there are none. Rope
// rotates PAIRS pairs from value ROPE_START of a head on.
//
// A head of HEAD_SIZE is padded to HEAD values. A page holds, for each KV head, its keys and then
// its values as f16, each in strips of 16 values for all of the page's tokens. With LATENT it
// has only keys, which serve as values too. With Q8 a strip has bytes, and the strips are followed
// by their scales: for each token, the largest magnitudes of eight strips as f16.

// The output of the query, key and value matrices, side by side.
@group(0) @binding(0) var<storage, read> projected: array<f32>;
// Per row its position and where its page table starts; see `table.rs`.
@group(0) @binding(1) var<storage, read> batch: array<u32>;
@group(0) @binding(2) var<storage, read> constants: array<f32>;
// A `cache_*` file binds the cache.

struct Attention {
    scale: f32,
    window: u32,
    // Of `projected`.
    stride: u32,
    key_start: u32,
    value_start: u32,
    query_epsilon: f32,
    key_epsilon: f32,
    magnitude: f32,
    // Places in `constants`, which starts with the rope's frequencies.
    query_gain: u32,
    key_gain: u32,
    sinks: u32,
    output_stride: u32,
    // How many positions a workgroup takes, when several share a query.
    share: u32,
    shares: u32,
    // The place of the spans in `batch`.
    spans: u32,
    // The pages that `cache` holds.
    first_page: u32,
    pages: u32,
    // Whether an earlier run, on another buffer of the cache, has left sums to go on from.
    resumes: u32,
    value_epsilon: f32,
    // Spans with fewer rows or more are left to another kernel.
    least_rows: u32,
    most_rows: u32,
}

var<immediate> attention: Attention;

const PAGE = 32u;
// In vectors: a strip of f16, and one head's keys or values in a page.
const STRIP = PAGE * 2u;
const SCALE_VECTORS = (STRIPS + 7u) / 8u;
const SLAB = select(STRIPS * STRIP, (STRIPS + SCALE_VECTORS) * PAGE, Q8 == 1u);
const SLABS = 2u - LATENT;
// From a key to its value.
const TO_VALUE = (SLABS - 1u) * SLAB;
const LARGEST_HALF = 65504.0;

fn position_of(row: u32) -> u32 {
    return batch[row * 2u];
}

fn first_visible(position: u32) -> u32 {
    return position + 1u - min(attention.window, position + 1u);
}

fn kv_head_of(head: u32) -> u32 {
    return (SKIPPED + head) / GROUP;
}

// The page of a position, counted from the first in `cache`.
fn page_of(row: u32, position: u32) -> u32 {
    return batch[batch[row * 2u + 1u] + position / PAGE] - attention.first_page;
}

// Whether `cache` holds a position. If not, another buffer does.
fn is_held(row: u32, position: u32) -> bool {
    return page_of(row, position) < attention.pages;
}

// Where a key starts in the cache.
fn key_at(row: u32, kv_head: u32, position: u32) -> u32 {
    let page = page_of(row, position);
    return (page * KV_HEADS + kv_head) * SLABS * SLAB + position % PAGE * (2u - Q8);
}

// Where a head's unfinished results for one share lie, for `merge.wgsl`.
fn partial_at(row: u32, head: u32, share: u32) -> u32 {
    return ((row * HEADS + head) * attention.shares + share) * (HEAD + 2u);
}

// How far into a key or value its `index`th eight values lie.
fn eighth(index: u32) -> u32 {
    return index / 2u * STRIP + index % 2u;
}

// The `index`th eight values of the key or value that starts at `start`.
fn load_eight(start: u32, index: u32) -> array<vec4f, 2> {
    if Q8 == 0u {
        let halves = cache[start + eighth(index)];
        return array(from_halves(halves.xy), from_halves(halves.zw));
    }
    let strip = index / 2u;
    let sixteen = cache[start + strip * PAGE];
    let codes = select(sixteen.xy, sixteen.zw, index % 2u == 1u);
    let scales = unpack2x16float(cache[start + (STRIPS + strip / 8u) * PAGE][strip / 2u % 4u]);
    let scale = select(scales.x, scales.y, strip % 2u == 1u);
    return array(unpack4x8snorm(codes.x) * scale, unpack4x8snorm(codes.y) * scale);
}

// The same as f16.
fn load_halves(start: u32, index: u32) -> vec4u {
    if Q8 == 0u {
        return cache[start + eighth(index)];
    }
    let eight = load_eight(start, index);
    return to_halves(eight[0], eight[1]);
}

// The part that lane `lane` of `lanes` has in the sum of squares of the run that holds `column`.
fn run_squares(start: u32, column: u32, run: u32, lane: u32, lanes: u32) -> f32 {
    let first = start + column / run * run;
    var squares = 0.0;
    for (var i = lane; i < run; i += lanes) {
        squares += projected[first + i] * projected[first + i];
    }
    return squares;
}

// The cosine and sine of a pair's angle. Frequencies are in 2^-32 turns, so that the product wraps
// exactly where a float would lose the angle at late positions.
fn rotation(position: u32, pair: u32) -> vec2f {
    let angle = f32(bitcast<i32>(position * bitcast<u32>(constants[pair]))) * 1.4629180793e-9;
    return vec2f(cos(angle), sin(angle)) * attention.magnitude;
}

// Value `index` of the head at `column`, with its norm's gain and rotated; 0 in the padding.
fn rotated(start: u32, column: u32, run: u32, gain: u32, position: u32, index: u32) -> f32 {
    let own = min(index, HEAD_SIZE - 1u);
    // Before the rotated values this wraps, and is large.
    let place = own - ROPE_START;
    let turns = place < 2u * PAIRS;
    let is_second = turns && place >= PAIRS;
    let partner = select(own, select(own + PAIRS, own - PAIRS, is_second), turns);
    var x = vec2f(projected[start + column + own], projected[start + column + partner]);
    if run != 0u {
        let at = gain + column % run;
        x *= vec2f(constants[at + own], constants[at + partner]);
    }
    let turn = rotation(position, select(0u, place % max(PAIRS, 1u), turns));
    let value = select(x.x, x.x * turn.x + select(-x.y, x.y, is_second) * turn.y, turns);
    return select(0.0, value, index < HEAD_SIZE);
}

fn query_value(row: u32, head: u32, index: u32) -> f32 {
    let start = row * attention.stride;
    let column = head * HEAD_SIZE;
    return rotated(start, column, QUERY_RUN, attention.query_gain, position_of(row), index);
}
