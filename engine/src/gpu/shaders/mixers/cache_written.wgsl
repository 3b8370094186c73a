// The cache, for a kernel that writes keys and values to it.

@group(0) @binding(3) var<storage, read_write> cache: array<vec4u>;

// A key and then a value, on their way to the cache.
var<workgroup> fresh: array<f32, SLABS * HEAD>;

// Four of `fresh`, within f16's range. The cache stays finite, so that what is masked later counts
// for nothing.
fn fresh_four(at: u32, factor: f32) -> vec4f {
    let four = vec4f(fresh[at], fresh[at + 1u], fresh[at + 2u], fresh[at + 3u]) * factor;
    let is_number = (bitcast<vec4u>(four) & vec4u(0x7fffffffu)) <= vec4u(0x7f800000u);
    return select(vec4f(), clamp(four, vec4f(-LARGEST_HALF), vec4f(LARGEST_HALF)), is_number);
}

// Writes the strips that share a vector of scales, of the key or value at `first` in `fresh`.
fn store_bytes(start: u32, first: u32, vector: u32, factor: f32) {
    var scales = vec4u();
    for (var strip = vector * 8u; strip < min(STRIPS, vector * 8u + 8u); strip++) {
        var fours: array<vec4f, 4>;
        var largest = 0.0;
        for (var i = 0u; i < 4u; i++) { // unrolled
            fours[i] = fresh_four(first + strip * 16u + i * 4u, factor);
            largest = max(largest, max4(abs(fours[i])));
        }
        let scale = pack2x16float(vec2f(largest, 0.0));
        let inverse = 1.0 / max(unpack2x16float(scale).x, 1e-30);
        var codes = vec4u();
        for (var i = 0u; i < 4u; i++) { // unrolled
            codes[i] = pack4x8snorm(fours[i] * inverse);
        }
        cache[start + strip * PAGE] = codes;
        scales[strip / 2u % 4u] |= scale << (strip % 2u * 16u);
    }
    cache[start + (STRIPS + vector) * PAGE] = scales;
}

// Writes a row's key and value for one KV head. Takes the whole workgroup.
fn store(thread: u32, row: u32, kv_head: u32) {
    let position = position_of(row);
    let keys = row * attention.stride + attention.key_start;
    let values = row * attention.stride + attention.value_start;
    let column = kv_head * HEAD_SIZE;
    let run = KEY_RUN;
    let cached = key_at(row, kv_head, position);
    var value_squares = 0.0;
    for (var i = thread; i < HEAD; i += THREADS) {
        fresh[i] = rotated(keys, column, run, attention.key_gain, position, i);
        if LATENT == 0u {
            let value = select(0.0, projected[values + column + min(i, HEAD_SIZE - 1u)], i < HEAD_SIZE);
            fresh[HEAD + i] = value;
            value_squares += value * value;
        }
    }
    var factors = vec2f(1.0);
    if run != 0u {
        let squares = reduce(thread, vec4f(run_squares(keys, column, run, thread, THREADS)), false);
        factors.x = norm_factor(squares.x, run, attention.key_epsilon);
    }
    if VALUE_NORM == 1u {
        let squares = reduce(thread, vec4f(value_squares), false);
        factors.y = norm_factor(squares.x, HEAD_SIZE, attention.value_epsilon);
    }
    workgroupBarrier();
    const WRITERS = select(HEAD / 8u, SCALE_VECTORS, Q8 == 1u);
    if thread < SLABS * WRITERS && is_held(row, position) {
        let is_value = thread / WRITERS;
        let start = cached + is_value * SLAB;
        let factor = select(factors.x, factors.y, is_value == 1u);
        if Q8 == 1u {
            store_bytes(start, is_value * HEAD, thread % WRITERS, factor);
        } else {
            let halves = to_halves(fresh_four(thread * 8u, factor), fresh_four(thread * 8u + 4u, factor));
            cache[start + eighth(thread % WRITERS)] = halves;
        }
    }
}
