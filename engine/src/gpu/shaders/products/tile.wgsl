// The product for many rows, in which a tile of weights stays in workgroup memory while TOKENS
// rows pass it. Both operands are f16, scaled row by row to fit, and sums are f32.
//
// Each thread decodes one line of weights, DEPTH chunks at a step. When GATED, the second half of
// the threads has the gate's lines. A `multiply_*` file holds the tile and does the arithmetic.

// Eights of values in a staged row. The odd pitch spreads rows over the memory's banks.
const STEP = DEPTH * 4u;
const PITCH = STEP + 1u;
const STAGED_TOKENS = THREADS * PITCH;
const STAGED = (THREADS + TOKENS) * PITCH;
// Results leave ROUND tokens at a time.
const ROUND = 16u;
const RESULT_PITCH = THREADS / 4u + 1u;
const COLUMNS = THREADS >> GATED;

var<workgroup> line_terms: array<vec2f, THREADS>;
var<workgroup> token_scales: array<f32, TOKENS>;
var<workgroup> destinations: array<u32, TOKENS>;

// What a thread loads for a step while the one before it is multiplied.
struct Loaded {
    weights: array<Packed, DEPTH>,
    inputs: array<vec4u, LOADS>,
}

fn load(line: Line, sources: array<u32, LOADS>, thread: u32, chunk: u32) -> Loaded {
    let last = line.matrix.chunks - 1u;
    var loaded: Loaded;
    for (var d = 0u; d < DEPTH; d++) { // unrolled
        loaded.weights[d] = fetch(line, min(chunk + d, last));
    }
    let vector = min(chunk * 4u + thread % STEP, last * 4u + 3u);
    for (var i = 0u; i < LOADS; i++) { // unrolled
        loaded.inputs[i] = halves[sources[i] + vector];
    }
    return loaded;
}

fn staged_token(thread: u32, index: u32) -> u32 {
    return (thread + index * THREADS) / STEP % TOKENS;
}

fn stage(line: Line, scale: f32, loaded: Loaded, thread: u32, chunk: u32) {
    for (var d = 0u; d < DEPTH; d++) { // unrolled
        // Past the end of the row the last chunk repeats, and must count for nothing.
        let factor = select(0.0, scale, chunk + d < line.matrix.chunks);
        let w = decode(line, loaded.weights[d], min(chunk + d, line.matrix.chunks - 1u), factor);
        for (var j = 0u; j < 4u; j++) { // unrolled
            put(thread * PITCH + d * 4u + j, to_halves(w[2u * j], w[2u * j + 1u]));
        }
    }
    for (var i = 0u; i < LOADS; i++) { // unrolled
        put(STAGED_TOKENS + staged_token(thread, i) * PITCH + thread % STEP, loaded.inputs[i]);
    }
}

fn result(token: u32, line: u32) -> f32 {
    let sum = spilled(token % ROUND * RESULT_PITCH + line / 4u, line % 4u);
    return sum * line_terms[line].y * token_scales[token] + line_terms[line].x;
}

fn emit_round(job: Job, thread: u32, first: u32) {
    let line = thread % COLUMNS;
    workgroupBarrier();
    if job.column + line < job.end {
        let end = min(first + ROUND, job.tokens);
        for (var token = first + thread / COLUMNS; token < end; token += 1u << GATED) {
            var value = result(token, line);
            if GATED == 1u {
                value = gated_product(result(token, line + COLUMNS), value);
            } else if job.activate {
                value = relu_squared(value);
            }
            emit(destinations[token], job.column + line, value);
        }
    }
    workgroupBarrier();
}

fn start(group: vec3u, thread: u32, worker: u32) {
    let job = job_of(group);
    if job.tokens == 0u {
        return;
    }
    let line = line_of(job, min(job.column + thread % COLUMNS, job.end - 1u), thread >= COLUMNS);
    let terms = terms_of(line);
    line_terms[thread] = vec2f(terms.x, undo(terms.y));
    for (var token = thread; token < job.tokens; token += THREADS) {
        token_scales[token] = half_scales[source(job, token)];
        destinations[token] = destination(job, token);
    }
    var sources: array<u32, LOADS>;
    for (var i = 0u; i < LOADS; i++) { // unrolled
        let token = min(staged_token(thread, i), job.tokens - 1u);
        sources[i] = source(job, token) * (product.input_stride / 8u);
    }

    var sums: Sums;
    var loaded = load(line, sources, thread, 0u);
    for (var chunk = 0u; chunk < line.matrix.chunks; chunk += DEPTH) {
        stage(line, terms.y, loaded, thread, chunk);
        loaded = load(line, sources, thread, chunk + DEPTH);
        workgroupBarrier();
        multiply(&sums, worker);
        workgroupBarrier();
    }
    for (var round = 0u; round < ROUNDS; round++) { // unrolled
        if round * ROUND < job.tokens {
            spill(&sums, worker, round);
            emit_round(job, thread, round * ROUND);
        }
    }
}
