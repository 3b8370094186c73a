// Attention for one row and up to four QUERIES that share a KV head, over a share of the positions.
//
// It goes through THREADS positions at a time: first each thread scores one key, then each weighs
// eight values of some of the positions. With STORES, no other row is of the same sequence, and
// the kernel writes the row's own key and value first.
//
// When SEGMENTED, the cache is several buffers. The kernel runs once for each, sees only the
// positions that lie there, and goes on from the sums that the run before it left.

// With one share and one buffer, the heads' outputs. Otherwise, for each head and share, HEAD sums
// that are not yet divided, the largest score and the sum of weights.
@group(0) @binding(4) var<storage, read_write> output: array<f32>;
// If BUDGET is not 0, so many entries of RATIO tokens for each row that has more. Such a row sees
// only their tokens, and then those that are in no entry yet.
@group(0) @binding(5) var<storage, read> selected: array<u32>;

const EIGHTHS = HEAD / 8u;
const KEY_LANES = THREADS / EIGHTHS;

var<workgroup> queries: array<f32, QUERIES * HEAD>;
var<workgroup> weights: array<vec4f, THREADS>;
var<workgroup> places: array<u32, THREADS>;
var<workgroup> lane_sums: array<vec4f, THREADS * 2u>;

// How many entries a row leaves out.
fn left_out(row: u32) -> u32 {
    return select(0u, max((position_of(row) + 1u) / RATIO, BUDGET) - BUDGET, BUDGET > 0u);
}

// The position of the `index`th token that a row sees, where a window skips none.
fn listed(row: u32, index: u32) -> u32 {
    if left_out(row) > 0u && index < BUDGET * RATIO {
        return selected[row * BUDGET + index / RATIO] * RATIO + index % RATIO;
    }
    return index + left_out(row) * RATIO;
}

// Fills `queries`, and returns what their scores must be multiplied by.
fn load_queries(thread: u32, row: u32, head: u32) -> vec4f {
    for (var i = thread; i < QUERIES * HEAD; i += THREADS) {
        queries[i] = query_value(row, head + i / HEAD, i % HEAD);
    }
    let run = QUERY_RUN;
    if run == 0u {
        return vec4f(attention.scale);
    }
    var squares = vec4f();
    for (var q = 0u; q < QUERIES; q++) { // unrolled
        let column = (head + q) * HEAD_SIZE;
        squares[q] = run_squares(row * attention.stride, column, run, thread, THREADS);
    }
    let means = reduce(thread, squares, false) / f32(max(run, 1u));
    return attention.scale * inverseSqrt(means + attention.query_epsilon);
}

fn four_queries(at: u32) -> vec4f {
    return vec4f(queries[at], queries[at + 1u], queries[at + 2u], queries[at + 3u]);
}

fn score(key: u32) -> vec4f {
    var scores = vec4f();
    for (var done = 0u; done < STRIPS; done += STRIP_RUN) {
        for (var step = 0u; step < STRIP_RUN; step++) { // unrolled
            let strip = done + step;
            for (var h = 0u; h < 2u; h++) { // unrolled
                let eight = load_eight(key, strip * 2u + h);
                for (var q = 0u; q < QUERIES; q++) { // unrolled
                    let at = q * HEAD + strip * 16u + h * 8u;
                    scores[q] += dot(eight[0], four_queries(at))
                        + dot(eight[1], four_queries(at + 4u));
                }
            }
        }
    }
    return scores;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.x * QUERIES;
    let kv_head = kv_head_of(head);
    let row = group.z;
    let position = position_of(row);
    let start = first_visible(position) + group.y * attention.share;
    let end = min(start + attention.share, position + 1u - left_out(row) * RATIO);
    let factors = load_queries(thread, row, head);
    if STORES == 1u && start <= position && position < end {
        // Workgroups of one KV head all write the same bits, and each reads only after its own.
        store(thread, row, kv_head);
        storageBarrier();
    }
    workgroupBarrier();

    // A sink is a score without a value, which the first share starts from.
    var largest = vec4f(LOWEST);
    var total = vec4f();
    if group.y == 0u {
        for (var q = 0u; q < QUERIES; q++) { // unrolled
            largest[q] = constants[attention.sinks + head + q];
        }
        total = vec4f(f32(thread == 0u));
    }
    let resumes = SEGMENTED == 1u && attention.resumes == 1u;
    if resumes {
        for (var q = 0u; q < QUERIES; q++) { // unrolled
            let at = partial_at(row, head + q, group.y) + HEAD;
            largest[q] = output[at];
            total[q] = select(0.0, output[at + 1u], thread == 0u);
        }
        storageBarrier();
    }
    let first_largest = largest;
    let lane = thread / EIGHTHS;
    var sums: array<array<vec4f, 2>, QUERIES>;
    for (var first = start; first < end; first += THREADS) {
        let own = listed(row, min(first + thread, end - 1u));
        let held = SEGMENTED == 0u || is_held(row, own);
        let seen = first + thread < end && held;
        let key = select(0u, key_at(row, kv_head, own), held);
        let scores = select(vec4f(LOWEST), score(key) * factors, seen);
        let raised = max(largest, reduce(thread, scores, true));
        let shrink = exp(max(largest - raised, vec4f(-100.0)));
        let weight = select(vec4f(), exp(scores - raised), seen);
        largest = raised;
        total = total * shrink + weight;
        weights[thread] = weight;
        places[thread] = key + TO_VALUE;
        workgroupBarrier();
        for (var q = 0u; q < QUERIES; q++) { // unrolled
            sums[q][0] *= shrink[q];
            sums[q][1] *= shrink[q];
        }
        for (var done = 0u; done < TURNS; done += TURN_RUN) {
            for (var step = 0u; step < TURN_RUN; step++) { // unrolled
                let turn = done + step;
                let index = min(lane + turn * KEY_LANES, THREADS - 1u);
                let share = select(vec4f(), weights[index], lane + turn * KEY_LANES < THREADS);
                let eight = load_eight(places[index], thread % EIGHTHS);
                for (var q = 0u; q < QUERIES; q++) { // unrolled
                    sums[q][0] += share[q] * eight[0];
                    sums[q][1] += share[q] * eight[1];
                }
            }
        }
    }
    total = reduce(thread, total, false);
    let finishes = SEGMENTED == 0u && attention.shares == 1u;

    for (var q = 0u; q < QUERIES; q++) { // unrolled
        lane_sums[thread * 2u] = sums[q][0];
        lane_sums[thread * 2u + 1u] = sums[q][1];
        workgroupBarrier();
        let partial = partial_at(row, head + q, group.y);
        for (var i = thread; i < HEAD_SIZE; i += THREADS) {
            var sum = 0.0;
            for (var other = 0u; other < KEY_LANES; other++) {
                sum += lane_sums[other * EIGHTHS * 2u + i / 4u][i % 4u];
            }
            if resumes {
                sum += output[partial + i] * exp(max(first_largest[q] - largest[q], -100.0));
            }
            if finishes {
                let column = (head + q) * HEAD_SIZE + i;
                output[row * attention.output_stride + column] = sum / total[q];
            } else {
                output[partial + i] = sum;
            }
        }
        if !finishes && thread == 0u {
            output[partial + HEAD] = largest[q];
            output[partial + HEAD + 1u] = total[q];
        }
        workgroupBarrier();
    }
}
