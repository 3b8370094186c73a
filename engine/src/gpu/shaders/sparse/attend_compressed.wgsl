// Compressed attention for one row and up to four QUERIES, with heads of QUADS vectors.
//
// A row sees the keys of its WINDOW, which lie in `input` or in the ring at RING, and then its
// entries. RATIO is 0 if there are none, and BUDGET is 0 if it takes them all. The kernel goes
// through THREADS keys at a time: first each thread scores one, then each weighs four values of all.

@group(0) @binding(5) var<storage, read> all_queries: array<vec4f>;
@group(0) @binding(6) var<storage, read> selected: array<u32>;
@group(0) @binding(7) var<storage, read_write> output: array<vec4f>;

var<workgroup> queries: array<vec4f, QUERIES * QUADS>;
var<workgroup> weights: array<vec4f, THREADS>;
var<workgroup> places: array<u32, THREADS>;

// Where the `index`th key that `row` sees starts. The first `recent` are those of its window.
fn place_of(row: u32, span: Span, recent: u32, index: u32) -> u32 {
    let position = position_of(row);
    if index < recent {
        return recent_place(span, position - index, RING, WINDOW - 1u, 4u * QUADS);
    }
    var entry = index - recent;
    if BUDGET > 0u && (position + 1u) / max(RATIO, 1u) > BUDGET {
        entry = selected[row * BUDGET + entry];
    }
    return entry_place(row, entry, max(RATIO, 1u), QUADS);
}

fn key_four(place: u32, is_recent: bool, index: u32) -> vec4f {
    if is_recent {
        return recent_four(place, index);
    }
    return from_halves(pages[place + index]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.y;
    let span = span_of(row);
    let first_quad = (row * HEADS + group.x * QUERIES) * QUADS;
    for (var i = thread; i < QUERIES * QUADS; i += THREADS) {
        queries[i] = all_queries[first_quad + i] * bitcast<f32>(SCALE_BITS);
    }
    workgroupBarrier();
    let recent = min(position_of(row) + 1u, WINDOW);
    let entries = select(0u, (position_of(row) + 1u) / max(RATIO, 1u), RATIO > 0u);
    let end = recent + select(entries, min(entries, BUDGET), BUDGET > 0u);

    // A sink is a score without a value.
    var largest = vec4f();
    for (var q = 0u; q < QUERIES; q++) { // unrolled
        largest[q] = constants[SINKS + group.x * QUERIES + q];
    }
    var total = vec4f(f32(thread == 0u));
    var sums: array<vec4f, QUERIES>;
    for (var first = 0u; first < end; first += THREADS) {
        let own = min(first + thread, end - 1u);
        let place = place_of(row, span, recent, own);
        var scores = vec4f();
        for (var i = 0u; i < QUADS; i += 8u) {
            for (var j = 0u; j < 8u; j++) { // unrolled
                let four = key_four(place, own < recent, i + j);
                for (var q = 0u; q < QUERIES; q++) { // unrolled
                    scores[q] += dot(four, queries[q * QUADS + i + j]);
                }
            }
        }
        let raised = max(largest, reduce(thread, scores, true));
        let shrink = exp(max(largest - raised, vec4f(-100.0)));
        let weight = select(vec4f(), exp(scores - raised), first + thread < end);
        largest = raised;
        total = total * shrink + weight;
        weights[thread] = weight;
        places[thread] = place;
        workgroupBarrier();
        for (var q = 0u; q < QUERIES; q++) { // unrolled
            sums[q] *= shrink[q];
        }
        if thread < QUADS {
            for (var key = 0u; key < min(THREADS, end - first); key += 4u) {
                for (var j = 0u; j < 4u; j++) { // unrolled
                    let is_recent = min(first + key + j, end - 1u) < recent;
                    let four = key_four(places[key + j], is_recent, thread);
                    for (var q = 0u; q < QUERIES; q++) { // unrolled
                        sums[q] += weights[key + j][q] * four;
                    }
                }
            }
        }
    }
    total = reduce(thread, total, false);
    if thread < QUADS {
        for (var q = 0u; q < QUERIES; q++) { // unrolled
            output[first_quad + q * QUADS + thread] = sums[q] / total[q];
        }
    }
}
