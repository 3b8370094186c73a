// Attention with `mma`, for some queries of one span and KV head, over a share of the positions.
// A span's queries are counted row by row, and within a row over the heads of the GROUP.
//
// A warp has 16 queries, and SLICES of 64 values of their head. Their scores, weights and sums stay
// in its registers. A workgroup has
//   a TEAM of warps side by side for a head that is wider, which add up their scores;
//   QUERY_WARPS for a prompt, which may share keys and values that are STAGED in workgroup memory;
//   KEY_WARPS for few rows, which take steps of RUNS times 16 positions in turn.
// With STORES, each span is one row, whose key and value the kernel writes first.

// With one share, the heads' outputs. Otherwise what `merge.wgsl` takes.
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

const WARPS = THREADS / 32u;
const QUERIES = QUERY_WARPS * 16u;
const KEYS = RUNS * 16u;
// Vectors of f16 in a query, and of floats in a warp's part of an output, with an odd pitch.
const EIGHTHS = TEAM * SLICES * 8u;
const OUTPUT_PITCH = SLICES * 16u + 1u;
// Words of a query for each thread of a subgroup.
const QUERY_WORDS = EIGHTHS * 4u / SUBGROUP;
// Blocks in a step.
const BLOCKS = RUNS * TEAM * SLICES * 2u;
// Scores are powers of two.
const LOG2_E = 1.442695041;
// The reference before any score, under which a masked one still has no weight.
const NO_REFERENCE = -1e30;
const MASKED = -1e35;
const STAGED_VECTORS = STAGED * BLOCKS * 128u;
// Without the barriers of staging, a team uses two sets of scores in turn.
const SCORE_SETS = 2u - STAGED;
const SCORE_VECTORS = u32(TEAM > 1u) * SCORE_SETS * THREADS * 2u * RUNS;

// A thread's part of 64 values of 16 keys or values, as `b` of eight `mma`.
alias Block = array<vec4u, 4>;
alias Queries = array<array<vec4u, 4>, SLICES>;
// For each eight keys.
alias Scores = array<vec4f, 2u * RUNS>;
alias Sums = array<array<vec4f, 8>, SLICES>;

// The queries; then staged blocks and a team's scores; in the end the sums.
var<workgroup> scratch: array<vec4u, max(max(QUERIES * EIGHTHS, STAGED_VECTORS + SCORE_VECTORS), WARPS * 8u * OUTPUT_PITCH)>;
// The reference and the sum of weights, for each warp's queries.
var<workgroup> softmaxes: array<vec2f, WARPS * 16u>;

// A workgroup's queries.
struct Tile {
    kv_head: u32,
    first_row: u32,
    // Counted in the span.
    first: u32,
    count: u32,
}

// Of a thread's two queries.
struct Softmax {
    references: vec2f,
    // This thread's part of the sums of weights.
    totals: vec2f,
}

fn row_of(tile: Tile, query: u32) -> u32 {
    return tile.first_row + (tile.first + min(query, tile.count - 1u)) / GROUP;
}

// Wraps for the heads of the group that an earlier rank has.
fn head_of(tile: Tile, query: u32) -> u32 {
    return tile.kv_head * GROUP + (tile.first + query) % GROUP - SKIPPED;
}

fn is_real(tile: Tile, query: u32) -> bool {
    return query < tile.count && head_of(tile, query) < HEADS;
}

// A subgroup takes a query, and puts each two of its values where `a` of `mma` has them.
fn stage_queries(tile: Tile, thread: u32) {
    for (var query = thread / SUBGROUP; query < tile.count; query += SUBGROUPS) {
        let row = row_of(tile, query);
        let head = min(head_of(tile, query), HEADS - 1u);
        var values: array<vec2f, QUERY_WORDS>;
        for (var i = 0u; i < QUERY_WORDS; i++) {
            let index = 2u * (i * SUBGROUP + thread % SUBGROUP);
            values[i] = vec2f(query_value(row, head, index), query_value(row, head, index + 1u));
        }
        var factor = attention.scale * LOG2_E;
        let run = QUERY_RUN;
        if run != 0u {
            var squares = run_squares(row * attention.stride, head * HEAD_SIZE, run, thread % SUBGROUP, SUBGROUP);
            for (var step = 0u; step < SHUFFLES; step++) { // unrolled
                squares += subgroupShuffleXor(squares, 1u << step);
            }
            factor *= norm_factor(squares, run, attention.query_epsilon);
        }
        for (var i = 0u; i < QUERY_WORDS; i++) {
            let word = i * SUBGROUP + thread % SUBGROUP;
            let fragment = query / 16u * EIGHTHS / 2u + word / 16u * 2u + word / 2u % 2u;
            let two = clamp(values[i] * factor, vec2f(-LARGEST_HALF), vec2f(LARGEST_HALF));
            scratch[fragment * 32u + query % 8u * 4u + word / 4u % 4u][word % 2u * 2u + query / 8u % 2u] = pack2x16float(two);
        }
    }
}

fn load_queries(tile: Tile, query: u32, part: u32, thread: u32) -> Queries {
    var queries: Queries;
    for (var slice = 0u; slice < SLICES; slice++) { // unrolled
        for (var i = 0u; i < 4u; i++) { // unrolled
            let fragment = query / 16u * EIGHTHS / 2u + (part * SLICES + slice) * 4u + i;
            let is_there = vec2u(query, query + 8u) < vec2u(tile.count);
            queries[slice][i] = select(vec4u(), scratch[fragment * 32u + thread % 32u], is_there.xyxy);
        }
    }
    return queries;
}

// A quad has two keys, and each of its threads two eighths of them. Of the values it has one eighth,
// and each thread the four positions whose weights it will have.
fn fetch_block(first_key: u32, slice: u32, is_value: bool, thread: u32) -> Block {
    let quad = thread % 32u / 4u;
    var block: Block;
    for (var i = 0u; i < 4u; i++) { // unrolled
        let key = i / 2u * 8u + select(quad, thread % 4u * 2u + i % 2u, is_value);
        let index = slice * 8u + select(i % 2u * 4u + thread % 4u, quad, is_value);
        let start = first_key + select(0u, TO_VALUE, is_value) + key * (2u - Q8);
        block[i] = load_halves(start, select(min(index, HEAD / 8u - 1u), index, HEAD == EIGHTHS * 8u));
    }
    return block;
}

// From eight values of four positions, to four positions of eight values.
fn transposed(block: Block) -> Block {
    var turned: Block;
    for (var i = 0u; i < 4u; i++) { // unrolled
        for (var half = 0u; half < 2u; half++) { // unrolled
            let a = bitcast<vec2h>(block[2u * half][i]);
            let b = bitcast<vec2h>(block[2u * half + 1u][i]);
            turned[i][half] = bitcast<u32>(vec2h(a.x, b.x));
            turned[i][half + 2u] = bitcast<u32>(vec2h(a.y, b.y));
        }
    }
    return turned;
}

// Where a run of 16 keys starts in the cache. Those past `last` are masked, so any will do.
fn run_at(tile: Tile, position: u32, last: u32) -> u32 {
    return key_at(tile.first_row, tile.kv_head, min(position, last / 16u * 16u));
}

// The blocks of a step that this warp stages. Odd ones are values.
fn fetch_step(tile: Tile, position: u32, last: u32, thread: u32) -> array<Block, LOADS> {
    var blocks: array<Block, LOADS>;
    for (var i = 0u; i < LOADS; i++) { // unrolled
        let index = thread / 32u * LOADS + i;
        let start = run_at(tile, position + index / (BLOCKS / RUNS) * 16u, last);
        blocks[i] = fetch_block(start, index / 2u % (TEAM * SLICES), index % 2u == 1u, thread);
    }
    return blocks;
}

fn stage_step(blocks: array<Block, LOADS>, thread: u32) {
    workgroupBarrier();
    for (var i = 0u; i < LOADS; i++) { // unrolled
        let index = thread / 32u * LOADS + i;
        var block = blocks[i];
        if index % 2u == 1u {
            block = transposed(block);
        }
        for (var j = 0u; j < 4u; j++) { // unrolled
            scratch[index * 128u + j * 32u + thread % 32u] = block[j];
        }
    }
}

fn staged_block(run: u32, slice: u32, is_value: bool, thread: u32) -> Block {
    let index = (run * TEAM * SLICES + slice) * 2u + u32(is_value);
    var block: Block;
    for (var j = 0u; j < 4u; j++) { // unrolled
        block[j] = scratch[index * 128u + j * 32u + thread % 32u];
    }
    return block;
}

// Gives each warp of a team the sum of their scores.
fn add_up(scores: ptr<function, Scores>, round: u32, thread: u32) {
    let first = STAGED_VECTORS + round % SCORE_SETS * THREADS * 2u * RUNS;
    for (var run = 0u; run < RUNS; run++) { // unrolled
        for (var half = 0u; half < 2u; half++) { // unrolled
            scratch[first + (2u * run + half) * THREADS + thread] = bitcast<vec4u>((*scores)[2u * run + half]);
        }
    }
    workgroupBarrier();
    *scores = Scores();
    let leader = thread / (32u * TEAM) * 32u * TEAM + thread % 32u;
    for (var part = 0u; part < TEAM; part++) { // unrolled
        for (var run = 0u; run < RUNS; run++) { // unrolled
            for (var half = 0u; half < 2u; half++) { // unrolled
                let at = first + (2u * run + half) * THREADS + leader + part * 32u;
                (*scores)[2u * run + half] += bitcast<vec4f>(scratch[at]);
            }
        }
    }
}

// What the scores of the keys from `first` on start as, for queries at `positions`.
fn mask(first: u32, positions: vec2u, thread: u32) -> Scores {
    var scores: Scores;
    for (var run = 0u; run < RUNS; run++) { // unrolled
        for (var half = 0u; half < 2u; half++) { // unrolled
            let keys = first + run * 16u + half * 8u + thread % 4u * 2u + vec4u(0u, 1u, 0u, 1u);
            // For later keys this wraps, and is beyond any window.
            let seen = positions.xxyy - keys < vec4u(min(attention.window, 1u << 31u));
            scores[2u * run + half] = select(vec4f(MASKED), vec4f(), seen);
        }
    }
    return scores;
}

// Raises the references to the largest scores so far.
fn make_room(softmax: ptr<function, Softmax>, sums: ptr<function, Sums>, scores: Scores) {
    var most = (*softmax).references.xxyy;
    for (var run = 0u; run < RUNS; run++) { // unrolled
        most = max(most, max(scores[2u * run], scores[2u * run + 1u]));
    }
    var largest = max(most.xz, most.yw);
    largest = max(largest, subgroupShuffleXor(largest, 1u));
    largest = max(largest, subgroupShuffleXor(largest, 2u));
    let shrink = exp2((*softmax).references - largest);
    *softmax = Softmax(largest, (*softmax).totals * shrink);
    for (var slice = 0u; slice < SLICES; slice++) { // unrolled
        for (var i = 0u; i < 8u; i++) { // unrolled
            (*sums)[slice][i] *= shrink.xxyy;
        }
    }
}

// Writes the outputs of each warp's first or second eight queries, joined over the KEY_WARPS.
fn emit(tile: Tile, sums: ptr<function, Sums>, half: u32, share: u32, thread: u32) {
    workgroupBarrier();
    for (var slice = 0u; slice < SLICES; slice++) { // unrolled
        for (var i = 0u; i < 4u; i++) { // unrolled
            var four: vec4f;
            for (var j = 0u; j < 4u; j++) { // unrolled
                let sum = (*sums)[slice][i % 2u * 4u + j];
                four[j] = select(sum[i / 2u], sum[i / 2u + 2u], half == 1u);
            }
            scratch[thread / 4u * OUTPUT_PITCH + slice * 16u + thread % 4u * 4u + i] = bitcast<vec4u>(four);
        }
    }
    workgroupBarrier();
    const FOURS = 2u * EIGHTHS;
    for (var item = thread; item < QUERY_WARPS * 8u * FOURS; item += THREADS) {
        let quad = item / FOURS % 8u;
        let query = item / FOURS / 8u * 16u + half * 8u + quad;
        if !is_real(tile, query) {
            continue;
        }
        let first_warp = query / 16u * KEY_WARPS * TEAM + item % FOURS / (SLICES * 16u);
        var reference = NO_REFERENCE;
        for (var i = 0u; i < KEY_WARPS; i++) {
            reference = max(reference, softmaxes[(first_warp + i * TEAM) * 16u + query % 16u].x);
        }
        var total = 0.0;
        var four = vec4f();
        for (var i = 0u; i < KEY_WARPS; i++) {
            let warp = first_warp + i * TEAM;
            let own = softmaxes[warp * 16u + query % 16u];
            let factor = exp2(max(own.x - reference, -200.0));
            total += own.y * factor;
            four += bitcast<vec4f>(scratch[(warp * 8u + quad) * OUTPUT_PITCH + item % (SLICES * 16u)]) * factor;
        }
        let row = row_of(tile, query);
        var start = row * attention.output_stride + head_of(tile, query) * HEAD_SIZE;
        if attention.shares == 1u {
            four /= total;
        } else {
            start = partial_at(row, head_of(tile, query), share);
            if item % FOURS == 0u {
                output[start + HEAD] = reference / LOG2_E;
                output[start + HEAD + 1u] = total;
            }
        }
        for (var i = 0u; i < 4u; i++) { // unrolled
            if item % FOURS * 4u + i < HEAD_SIZE {
                output[start + item % FOURS * 4u + i] = four[i];
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let share = group.x / KV_HEADS;
    var first_row = group.z;
    var rows = 1u;
    if STORES == 0u {
        first_row = batch[attention.spans + group.z * 3u];
        rows = batch[attention.spans + group.z * 3u + 1u] - first_row;
    }
    // The last tiles have the most to do, so they start first.
    let first = (groups.y - 1u - group.y) * QUERIES;
    if first >= rows * GROUP || rows < attention.least_rows || rows > attention.most_rows {
        return;
    }
    let tile = Tile(group.x % KV_HEADS, first_row, first, min(rows * GROUP - first, QUERIES));
    let part = thread / 32u % TEAM;
    let turn = thread / 32u / TEAM % KEY_WARPS;
    let query = thread / 32u / TEAM / KEY_WARPS * 16u + thread % 32u / 4u;
    let positions = vec2u(position_of(row_of(tile, query)), position_of(row_of(tile, query + 8u)));
    let earliest = position_of(row_of(tile, 0u));
    let last = position_of(row_of(tile, QUERIES));

    // In rounds, in which each of the KEY_WARPS takes a step.
    const ROUND = KEY_WARPS * KEYS;
    let start = first_visible(earliest) / KEYS * KEYS;
    let rounds = (last - start) / ROUND + 1u;
    let first_round = (rounds * share + attention.shares - 1u) / attention.shares;
    let end_round = (rounds * (share + 1u) + attention.shares - 1u) / attention.shares;

    var fetched: array<Block, LOADS>;
    if STAGED == 1u {
        fetched = fetch_step(tile, start + first_round * ROUND, last, thread);
    }
    stage_queries(tile, thread);
    if STORES == 1u && end_round == rounds {
        // Workgroups of one KV head all write the same bits, and each reads only after its own.
        store(thread, first_row, tile.kv_head);
        storageBarrier();
    }
    workgroupBarrier();
    let queries = load_queries(tile, query, part, thread);
    if STAGED == 0u && TEAM > 1u {
        workgroupBarrier();
    }

    // A sink is a score without a value, which the first share starts from.
    var softmax = Softmax(vec2f(NO_REFERENCE), vec2f());
    if share == 0u && turn == 0u {
        for (var i = 0u; i < 2u; i++) { // unrolled
            let sink = constants[attention.sinks + min(head_of(tile, query + 8u * i), HEADS - 1u)];
            softmax.references[i] = max(sink, NO_REFERENCE / LOG2_E) * LOG2_E;
            softmax.totals[i] = f32(thread % 4u == 0u);
        }
    }
    var sums: Sums;
    for (var round = first_round; round < end_round; round++) {
        let position = start + round * ROUND + turn * KEYS;
        var keys: array<array<Block, SLICES>, RUNS>;
        var values: array<array<Block, SLICES>, RUNS>;
        if STAGED == 1u {
            stage_step(fetched, thread);
            fetched = fetch_step(tile, position + ROUND, last, thread);
            workgroupBarrier();
        } else {
            for (var run = 0u; run < RUNS; run++) { // unrolled
                let at = run_at(tile, position + run * 16u, last);
                for (var slice = 0u; slice < SLICES; slice++) { // unrolled
                    keys[run][slice] = fetch_block(at, part * SLICES + slice, false, thread);
                    values[run][slice] = fetch_block(at, part * SLICES + slice, true, thread);
                }
            }
        }
        var scores = Scores();
        if position + KEYS > earliest + 1u || position < first_visible(last) {
            scores = mask(position, positions, thread);
        }
        for (var slice = 0u; slice < SLICES; slice++) { // unrolled
            for (var run = 0u; run < RUNS; run++) { // unrolled
                var block = keys[run][slice];
                if STAGED == 1u {
                    block = staged_block(run, part * SLICES + slice, false, thread);
                }
                for (var i = 0u; i < 4u; i++) { // unrolled
                    const at = 2u * run + i / 2u;
                    scores[at] = mma(thread, queries[slice][i % 2u * 2u], block[i].xy, scores[at]);
                    scores[at] = mma(thread, queries[slice][i % 2u * 2u + 1u], block[i].zw, scores[at]);
                }
            }
        }
        if TEAM > 1u {
            add_up(&scores, round, thread);
        }
        make_room(&softmax, &sums, scores);
        for (var run = 0u; run < RUNS; run++) { // unrolled
            let early = exp2(scores[2u * run] - softmax.references.xxyy);
            let late = exp2(scores[2u * run + 1u] - softmax.references.xxyy);
            softmax.totals += (early.xz + early.yw) + (late.xz + late.yw);
            let weights = to_halves(early, late);
            for (var slice = 0u; slice < SLICES; slice++) { // unrolled
                var block = transposed(values[run][slice]);
                if STAGED == 1u {
                    block = staged_block(run, part * SLICES + slice, true, thread);
                }
                for (var i = 0u; i < 4u; i++) { // unrolled
                    sums[slice][2u * i] = mma(thread, weights, block[i].xy, sums[slice][2u * i]);
                    sums[slice][2u * i + 1u] = mma(thread, weights, block[i].zw, sums[slice][2u * i + 1u]);
                }
            }
        }
    }

    var totals = softmax.totals + subgroupShuffleXor(softmax.totals, 1u);
    totals += subgroupShuffleXor(totals, 2u);
    if thread % 4u == 0u {
        let at = thread / 32u * 16u + thread % 32u / 4u;
        softmaxes[at] = vec2f(softmax.references.x, totals.x);
        softmaxes[at + 8u] = vec2f(softmax.references.y, totals.y);
    }
    for (var half = 0u; half < 2u && half * 8u < tile.count; half++) {
        emit(tile, &sums, half, share, thread);
    }
}
