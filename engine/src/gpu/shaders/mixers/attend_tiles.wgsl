// Attention for one head and a tile of a span's rows, a page at a time, with cooperative matrices.
//
// A subgroup has 16 QUERIES. A cooperative matrix's elements cannot be reached, so scores go
// through workgroup memory, where a TEAM of threads turns each query's into weights. For the same
// reason the sums are rescaled only when a score outgrows its query's reference by HEADROOM.

@group(0) @binding(4) var<storage, read_write> output: array<f32>;

alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sum = coop_mat16x16<f32, C>;
alias Queries = array<Left, STRIPS>;
alias Sums = array<Sum, STRIPS>;
// A thread's part of a page's keys and values.
alias Fetched = array<vec4u, STRIPS>;

// Weights stay under e^8, well within f16.
const HEADROOM = 8.0;
const TEAM = THREADS / QUERIES;
// In vectors of four. The odd ends spread rows over the memory's banks.
const PITCH = HEAD / 4u + 2u;
const SCORE_PITCH = PAGE / 4u + 1u;
const WEIGHT_PITCH = PAGE / 4u + 2u;

// The queries at first, then a page's keys followed by its values.
var<workgroup> staged: array<vec4<f16>, 2u * PAGE * PITCH>;
var<workgroup> scores: array<vec4f, QUERIES * SCORE_PITCH>;
var<workgroup> weights: array<vec4<f16>, QUERIES * WEIGHT_PITCH>;
var<workgroup> query_factors: array<f32, QUERIES>;
// The last page at which a reference was raised. As a lone word it would push the arrays off the
// 16-byte alignment that cooperative loads need.
var<workgroup> raised_at: vec4u;

// Sixteen threads take each query.
fn stage_queries(thread: u32, first_row: u32, last_row: u32, head: u32) {
    let lane = thread % 16u;
    let run = QUERY_RUN;
    for (var query = thread / 16u; query < QUERIES; query += THREADS / 16u) {
        let row = min(first_row + query, last_row);
        var values: array<f32, STRIPS>;
        var largest = 0.0;
        for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
            values[strip] = query_value(row, head, strip * 16u + lane);
            largest = max(largest, abs(values[strip]));
        }
        var squares = 0.0;
        if run != 0u {
            squares = run_squares(row * attention.stride, head * HEAD_SIZE, run, lane, 16u);
        }
        for (var step = 0u; step < 4u; step++) { // unrolled
            largest = max(largest, subgroupShuffleXor(largest, 1u << step));
            squares += subgroupShuffleXor(squares, 1u << step);
        }
        let scale = half_scale(largest);
        for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
            staged[query * PITCH + strip * 4u + lane / 4u][lane % 4u] = f16(values[strip] * scale);
        }
        if lane == 0u {
            let norm = select(1.0, norm_factor(squares, run, attention.query_epsilon), run != 0u);
            query_factors[query] = attention.scale * norm * undo(scale);
        }
    }
}

fn load_queries(queries: ptr<function, Queries>, first: u32) {
    for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
        (*queries)[strip] = coopLoadT<Left>(&staged[first * PITCH + strip * 4u], PITCH);
    }
}

// Half of the threads take the keys, and half the values.
fn fetch_page(thread: u32, start: u32) -> Fetched {
    var fetched: Fetched;
    for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
        let slab = start + thread / STRIP * TO_VALUE;
        if Q8 == 1u {
            let eight = load_eight(slab + thread % STRIP / 2u, strip * 2u + thread % 2u);
            fetched[strip] = to_halves(eight[0], eight[1]);
        } else {
            fetched[strip] = cache[slab + strip * STRIP + thread % STRIP];
        }
    }
    return fetched;
}

fn stage_page(thread: u32, fetched: Fetched) {
    for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
        let at = thread / 2u * PITCH + strip * 4u + thread % 2u * 2u;
        staged[at] = bitcast<vec4<f16>>(fetched[strip].xy);
        staged[at + 1u] = bitcast<vec4<f16>>(fetched[strip].zw);
    }
}

fn score(queries: ptr<function, Queries>, first: u32) {
    for (var h = 0u; h < 2u; h++) { // unrolled
        var sum = Sum();
        for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
            let keys = coopLoad<Right>(&staged[h * 16u * PITCH + strip * 4u], PITCH);
            sum = coopMultiplyAdd((*queries)[strip], keys, sum);
        }
        coopStoreT(sum, &scores[first * SCORE_PITCH + h * 4u], SCORE_PITCH);
    }
}

fn weigh(sums: ptr<function, Sums>, first: u32) {
    for (var h = 0u; h < 2u; h++) { // unrolled
        let left = coopLoadT<Left>(&weights[first * WEIGHT_PITCH + h * 4u], WEIGHT_PITCH);
        for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
            let values = coopLoadT<Right>(&staged[(PAGE + h * 16u) * PITCH + strip * 4u], PITCH);
            (*sums)[strip] = coopMultiplyAdd(left, values, (*sums)[strip]);
        }
    }
}

// Puts one strip of the sums where threads can reach it.
fn expose(sums: ptr<function, Sums>, strip: u32, first: u32) {
    workgroupBarrier();
    coopStoreT((*sums)[strip], &scores[first * SCORE_PITCH], SCORE_PITCH);
    workgroupBarrier();
}

fn rescale(sums: ptr<function, Sums>, thread: u32, first: u32, factor: f32) {
    for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
        expose(sums, strip, first);
        for (var i = thread % TEAM; i < 4u; i += TEAM) {
            scores[thread / TEAM * SCORE_PITCH + i] *= factor;
        }
        workgroupBarrier();
        (*sums)[strip] = coopLoadT<Sum>(&scores[first * SCORE_PITCH], SCORE_PITCH);
    }
}

struct Softmax {
    reference: f32,
    // This thread's part of the sum of weights.
    total: f32,
}

// Turns a page's scores into weights, and returns what the earlier sums must be multiplied by.
fn soften(softmax: ptr<function, Softmax>, thread: u32, page: u32, position: u32) -> f32 {
    let query = thread / TEAM;
    let own = thread % TEAM * OWN;
    var seen: array<vec4f, OWN>;
    var largest = LOWEST;
    for (var i = 0u; i < OWN; i++) { // unrolled
        let keys = page * PAGE + (own + i) * 4u + vec4u(0u, 1u, 2u, 3u);
        let visible = (keys <= vec4u(position)) & (keys >= vec4u(first_visible(position)));
        let four = scores[query * SCORE_PITCH + own + i] * query_factors[query];
        seen[i] = select(vec4f(LOWEST), four, visible);
        largest = max(largest, max4(seen[i]));
    }
    for (var other = 1u; other < TEAM; other *= 2u) {
        largest = max(largest, subgroupShuffleXor(largest, other));
    }
    var factor = 1.0;
    if largest > (*softmax).reference + HEADROOM {
        factor = exp(max((*softmax).reference - largest, -100.0));
        *softmax = Softmax(largest, (*softmax).total * factor);
        raised_at.x = page;
    }
    for (var i = 0u; i < OWN; i++) { // unrolled
        let four = select(vec4f(), exp(seen[i] - (*softmax).reference), seen[i] > vec4f(LOWEST));
        (*softmax).total += sum4(four);
        weights[query * WEIGHT_PITCH + own + i] = vec4<f16>(four);
    }
    return factor;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let head = group.x;
    let kv_head = kv_head_of(head);
    let span = attention.spans + group.z * 3u;
    // The last tiles have the most to do, so they start first.
    let first_row = batch[span] + (groups.y - 1u - group.y) * QUERIES;
    if first_row >= batch[span + 1u] {
        return;
    }
    let last_row = min(first_row + QUERIES, batch[span + 1u]) - 1u;
    let row = first_row + thread / TEAM;
    let position = position_of(min(row, last_row));
    let first_page = first_visible(position_of(first_row)) / PAGE;
    let last_page = position_of(last_row) / PAGE;
    // If subgroups are smaller than they might be, the extra ones repeat work.
    let first = subgroup * 16u % QUERIES;

    if thread == 0u {
        raised_at.x = first_page;
    }
    stage_queries(thread, first_row, last_row, head);
    var fetched = fetch_page(thread, key_at(first_row, kv_head, first_page * PAGE));
    workgroupBarrier();
    var queries: Queries;
    load_queries(&queries, first);
    var sums: Sums;
    // A sink is a score without a value.
    var softmax = Softmax(constants[attention.sinks + head], f32(thread % TEAM == 0u));
    for (var page = first_page; page <= last_page; page++) {
        workgroupBarrier();
        stage_page(thread, fetched);
        fetched = fetch_page(thread, key_at(first_row, kv_head, min(page + 1u, last_page) * PAGE));
        workgroupBarrier();
        score(&queries, first);
        workgroupBarrier();
        let factor = soften(&softmax, thread, page, position);
        workgroupBarrier();
        if raised_at.x == page && page > first_page {
            rescale(&sums, thread, first, factor);
        }
        weigh(&sums, first);
    }

    var total = softmax.total;
    for (var other = 1u; other < TEAM; other *= 2u) {
        total += subgroupShuffleXor(total, other);
    }
    workgroupBarrier();
    query_factors[thread / TEAM] = 1.0 / total;
    for (var strip = 0u; strip < STRIPS; strip++) { // unrolled
        expose(&sums, strip, first);
        let index = strip * 16u + thread % 16u;
        for (var query = thread / 16u; query <= last_row - first_row; query += THREADS / 16u) {
            let sum = scores[query * SCORE_PITCH + thread % 16u / 4u][thread % 4u];
            if index < HEAD_SIZE {
                let at = (first_row + query) * attention.output_stride + head * HEAD_SIZE + index;
                output[at] = sum * query_factors[query];
            }
        }
    }
}
