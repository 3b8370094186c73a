// A workgroup lists one row's BUDGET best entries in order. Of equal scores the first wins.
//
// It finds the lowest score that is taken a byte at a time, by counting. Then each thread goes
// through a run of the entries.

@group(0) @binding(5) var<storage, read> scores: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> selected: array<u32>;

const BINS = 256u;

var<workgroup> counts: array<atomic<u32>, BINS>;
// The counts of every 16 bins together.
var<workgroup> coarse: array<u32, 16>;
// For each thread's run, how many scores lie above the lowest, and how many equal it.
var<workgroup> tallies: array<vec2u, THREADS>;

// The keys of four entries, which order as their scores do. They are 0 past the last entry.
fn keys_at(slab_row: u32, quad: u32, entries: u32) -> vec4u {
    let bits = bitcast<vec4u>(scores[slab_row * (step.score_stride / 4u) + quad]);
    let keys = select(bits | vec4u(0x80000000u), vec4u() - bits, bits >= vec4u(0x80000000u));
    return select(vec4u(), max(keys, vec4u(1u)), quad * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u(entries));
}

// The highest bin such that `wanted` keys lie in it or above, and how many are wanted from it.
fn cut_bin(wanted: u32) -> vec2u {
    var left = wanted;
    var bin = 15u;
    while bin > 0u && coarse[bin] < left {
        left -= coarse[bin];
        bin -= 1u;
    }
    bin = bin * 16u + 15u;
    while bin > 0u && atomicLoad(&counts[bin]) < left {
        left -= atomicLoad(&counts[bin]);
        bin -= 1u;
    }
    return vec2u(bin, left);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = step.first_row + group.x;
    let entries = (position_of(row) + 1u) / RATIO;
    if entries <= BUDGET {
        return;
    }
    let quads = (entries + 3u) / 4u;
    var lowest = 0u;
    var known = 0u;
    var wanted = BUDGET;
    for (var byte = 0u; byte < 4u; byte++) {
        let shift = 24u - 8u * byte;
        for (var bin = thread; bin < BINS; bin += THREADS) {
            atomicStore(&counts[bin], 0u);
        }
        workgroupBarrier();
        for (var quad = thread; quad < quads; quad += THREADS) {
            let keys = keys_at(group.x, quad, entries);
            for (var j = 0u; j < 4u; j++) { // unrolled
                if (keys[j] & known) == lowest {
                    atomicAdd(&counts[(keys[j] >> shift) % BINS], 1u);
                }
            }
        }
        workgroupBarrier();
        if thread < 16u {
            var sum = 0u;
            for (var j = 0u; j < 16u; j++) { // unrolled
                sum += atomicLoad(&counts[thread * 16u + j]);
            }
            coarse[thread] = sum;
        }
        workgroupBarrier();
        let cut = cut_bin(wanted);
        lowest |= cut.x << shift;
        known |= 255u << shift;
        wanted = cut.y;
        workgroupBarrier();
    }

    let run = (quads + THREADS - 1u) / THREADS;
    let end = min((thread + 1u) * run, quads);
    var tally = vec2u();
    for (var quad = thread * run; quad < end; quad++) {
        let keys = keys_at(group.x, quad, entries);
        for (var j = 0u; j < 4u; j++) { // unrolled
            tally += vec2u(u32(keys[j] > lowest), u32(keys[j] == lowest));
        }
    }
    tallies[thread] = tally;
    workgroupBarrier();
    var before = vec2u();
    for (var other = 0u; other < thread; other++) {
        before += tallies[other];
    }
    for (var quad = thread * run; quad < end; quad++) {
        let keys = keys_at(group.x, quad, entries);
        for (var j = 0u; j < 4u; j++) { // unrolled
            if keys[j] > lowest || (keys[j] == lowest && before.y < wanted) {
                selected[row * BUDGET + before.x + min(before.y, wanted)] = quad * 4u + j;
            }
            before += vec2u(u32(keys[j] > lowest), u32(keys[j] == lowest));
        }
    }
}
