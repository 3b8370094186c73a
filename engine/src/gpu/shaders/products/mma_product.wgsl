// The product for several rows or many with `mma`. Weights are decoded in registers and go straight
// into it as `a`, while eight tokens at a time are `b`.
//
// A quad has LINES lines of weights, a band apart, or when GATED pairs of an up and a gate line. A
// stride is 256 values of them, in two steps; each thread takes two neighbouring chunks, one a step.
// `prepare.wgsl` has INTERLEAVED the input to suit.
//
// With many tokens the warps take different lines, and share the input, which is STAGED in
// workgroup memory. With few, each warp loads it, and so many SPLITS of them may share out the
// strides of the same lines; with ONCE, each has at most one. PAIRED chunks lie in the same bytes.

const ROW_WARPS = THREADS / 32u / SPLITS;
const WARP_COLUMNS = (LINES * BAND) >> GATED;
const COLUMNS = ROW_WARPS * WARP_COLUMNS;
// Vectors of one token in a step.
const STEP = 16u;
// Weights are fitted to 2^4 only, so that `decode_halves.wgsl` has room for a scale of eight times
// the largest.
const HEADROOM = 2048.0;

alias Lines = array<Line, LINES>;
alias Fetched = array<Packed, LINES>;
alias Weights = array<Decoded, LINES>;
// For each eight tokens and pair of lines.
alias Sums = array<array<vec4f, PAIRS>, EIGHTS>;
// The vectors of the input that a thread loads in a step, and where its rows start.
alias Inputs = array<vec4u, LOADS>;
alias Sources = array<u32, LOADS>;

// Two steps of the input, or in the end the sums of the splits.
var<workgroup> staged: array<vec4u, max(STAGED * 2u * TOKENS * STEP, u32(SPLITS > 1u) * THREADS * EIGHTS * PAIRS) + 1u>;
var<workgroup> token_scales: array<f32, TOKENS>;
// Where each token's output starts.
var<workgroup> destinations: array<u32, TOKENS>;

fn chunk_of(thread: u32, stride: u32, step: u32) -> u32 {
    return (stride * 4u + thread % 4u) * 2u + step;
}

// Past the end of its line a thread takes the last chunk again, which then counts for nothing.
fn present_chunk(line: Line, thread: u32, stride: u32, step: u32) -> u32 {
    if PAIRED == 1u {
        return chunk_of(thread, min(stride, line.matrix.chunks / 8u - 1u), step);
    }
    return min(chunk_of(thread, stride, step), line.matrix.chunks - 1u);
}

// Eight neighbouring threads fetch one chunk of a band, which is one cache line at a time.
fn fetch_lines(lines: Lines, thread: u32, stride: u32, step: u32) -> Fetched {
    var fetched: Fetched;
    for (var i = 0u; i < LINES; i++) { // unrolled
        let line = Line(lines[i].matrix, lines[i].row / BAND * BAND + thread % BAND);
        fetched[i] = fetch(line, present_chunk(lines[0], thread / BAND, stride, step));
    }
    return fetched;
}

// Gives each thread the chunks of its own lines.
fn hand_out(fetched: Fetched, thread: u32) -> Fetched {
    var own: Fetched;
    for (var i = 0u; i < LINES; i++) { // unrolled
        own[i] = packed_from(thread, thread % 4u * BAND + thread % 32u / 4u, fetched[i]);
    }
    return own;
}

fn decode_lines(lines: Lines, fits: vec4f, fetched: Fetched, thread: u32, stride: u32, step: u32) -> Weights {
    let chunk = present_chunk(lines[0], thread, stride, step);
    let factors = select(vec4f(), fits, chunk_of(thread, stride, step) < lines[0].matrix.chunks);
    var weights: Weights;
    for (var i = 0u; i < LINES; i++) { // unrolled
        weights[i] = decode(lines[i], fetched[i], chunk, factors[i]);
    }
    return weights;
}

fn sources_of(job: Job, thread: u32) -> Sources {
    let vectors = (product.input_stride + 255u) / 256u * 2u * STEP;
    var sources: Sources;
    for (var i = 0u; i < LOADS; i++) { // unrolled
        let token = select(i / 4u * 8u + thread % 32u / 4u, (thread + i * THREADS) / STEP, STAGED == 1u);
        let vector = select(i % 4u * 4u + thread % 4u, thread % STEP, STAGED == 1u);
        sources[i] = source(job, min(token, job.tokens - 1u)) * vectors + vector;
    }
    return sources;
}

fn load_inputs(sources: Sources, stride: u32, step: u32) -> Inputs {
    var inputs: Inputs;
    for (var i = 0u; i < LOADS; i++) { // unrolled
        inputs[i] = halves[sources[i] + (stride * 2u + step) * STEP];
    }
    return inputs;
}

// Odd tokens swap their vectors about, which spreads a read over the memory's banks.
fn staged_at(step: u32, token: u32, vector: u32) -> u32 {
    return (step * TOKENS + token) * STEP + (vector ^ (token % 2u * 4u));
}

fn stage(inputs: Inputs, thread: u32, step: u32) {
    for (var i = 0u; i < LOADS; i++) { // unrolled
        staged[staged_at(step, thread / STEP, thread % STEP) + i * THREADS] = inputs[i];
    }
}

fn multiply(sums: ptr<function, Sums>, w: Weights, inputs: Inputs, thread: u32, step: u32) {
    for (var j = 0u; j < 4u; j++) { // unrolled
        for (var eight = 0u; eight < EIGHTS; eight++) { // unrolled
            var x = inputs[(eight * 4u + j) % LOADS];
            if STAGED == 1u {
                x = staged[staged_at(step, thread % 32u / 4u, j * 4u + thread % 4u) + eight * 8u * STEP];
            }
            for (var pair = 0u; pair < PAIRS; pair++) { // unrolled
                let a = w[2u * pair][j];
                let b = w[2u * pair + 1u][j];
                let sum = mma(thread, vec4u(a.x, b.x, a.y, b.y), x.xy, (*sums)[eight][pair]);
                (*sums)[eight][pair] = mma(thread, vec4u(a.z, b.z, a.w, b.w), x.zw, sum);
            }
        }
    }
}

// Leaves the sums of all splits with the first. Takes the whole workgroup.
fn join_splits(sums: ptr<function, Sums>, thread: u32) {
    if SPLITS > 1u {
        for (var eight = 0u; eight < EIGHTS; eight++) { // unrolled
            for (var pair = 0u; pair < PAIRS; pair++) { // unrolled
                staged[(eight * PAIRS + pair) * THREADS + thread] = bitcast<vec4u>((*sums)[eight][pair]);
            }
        }
    }
    workgroupBarrier();
    if thread >= ROW_WARPS * 32u {
        return;
    }
    for (var other = ROW_WARPS * 32u; other < THREADS; other += ROW_WARPS * 32u) {
        for (var eight = 0u; eight < EIGHTS; eight++) { // unrolled
            for (var pair = 0u; pair < PAIRS; pair++) { // unrolled
                (*sums)[eight][pair] += bitcast<vec4f>(staged[(eight * PAIRS + pair) * THREADS + other + thread]);
            }
        }
    }
}

fn put(at: u32, value: f32) {
    if ACCUMULATES == 1u {
        output[at] += value * product.scale;
    } else {
        output[at] = value * product.scale;
    }
}

// Writes what a pair of lines gave for one token.
fn emit_pair(job: Job, at: u32, values: vec2f) {
    if GATED == 1u {
        put(at, gated_product(values.y, values.x));
        return;
    }
    for (var i = 0u; i < 2u; i++) { // unrolled
        put(at + i * BAND, select(values[i], relu_squared(values[i]), job.activate));
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    if job.tokens == 0u {
        return;
    }
    let split = thread / 32u / ROW_WARPS;
    let first_column = job.column + thread / 32u % ROW_WARPS * WARP_COLUMNS;
    let column = min(first_column, job.end - WARP_COLUMNS) + thread % 32u / 4u;
    var lines: Lines;
    for (var i = 0u; i < LINES; i++) { // unrolled
        lines[i] = line_of(job, column, i % 2u * GATED == 1u);
        lines[i].row += (i >> GATED) * BAND;
    }
    var fetched = fetch_lines(lines, thread, split, 0u);
    var fits = vec4f(1.0);
    for (var i = 0u; i < LINES; i++) { // unrolled
        fits[i] = terms_of(lines[i]).y / HEADROOM;
    }
    let sources = sources_of(job, thread);
    let strides = (lines[0].matrix.chunks + 7u) / 8u;
    var inputs = load_inputs(sources, min(split, strides - 1u), 0u);
    if thread < job.tokens {
        token_scales[thread] = half_scales[source(job, thread)];
        destinations[thread] = product.output_start + destination(job, thread) * product.output_stride;
    }

    var sums: Sums;
    for (var done = 0u; done < strides; done += SPLITS) {
        let stride = done + split;
        var own: Fetched;
        for (var step = 0u; step < 2u; step++) { // unrolled
            // Loads have no condition, or the compiler would wait for them where the paths join.
            // The barrier keeps it from moving them to their use.
            let next = min(stride + step * SPLITS, strides - 1u);
            let goes_on = step == 0u || ONCE == 0u;
            if PAIRED == 0u || step == 0u {
                own = hand_out(fetched, thread);
            }
            if PAIRED == 0u && goes_on {
                fetched = fetch_lines(lines, thread, next, 1u - step);
            }
            if STAGED == 1u {
                stage(inputs, thread, step);
                inputs = load_inputs(sources, next, 1u - step);
                workgroupBarrier();
            }
            let weights = decode_lines(lines, fits, own, thread, stride, step);
            if PAIRED == 1u && step == 1u && goes_on {
                fetched = fetch_lines(lines, thread, next, 0u);
            }
            multiply(&sums, weights, inputs, thread, step);
            if STAGED == 0u && goes_on {
                inputs = load_inputs(sources, next, 1u - step);
            }
        }
        if ONCE == 1u {
            break;
        }
    }

    join_splits(&sums, thread);
    if split > 0u || first_column >= job.end {
        return;
    }
    var biases = vec4f();
    var scales = vec4f();
    for (var i = 0u; i < LINES; i++) { // unrolled
        biases[i] = terms_of(lines[i]).x;
        scales[i] = undo(fits[i]);
    }
    for (var eight = 0u; eight < EIGHTS; eight++) { // unrolled
        for (var i = 0u; i < 2u; i++) { // unrolled
            let token = eight * 8u + thread % 4u * 2u + i;
            if token < job.tokens {
                for (var pair = 0u; pair < PAIRS; pair++) { // unrolled
                    let sum = vec2f(sums[eight][pair][i], sums[eight][pair][i + 2u]) * token_scales[token];
                    let values = fma(sum, select(scales.xy, scales.zw, pair == 1u), select(biases.xy, biases.zw, pair == 1u));
                    emit_pair(job, destinations[token] + column + ((2u * pair * BAND) >> GATED), values);
                }
            }
        }
    }
}
