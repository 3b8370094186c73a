// Moves the bits of tiles from the CPU's layout into a bank's; unstrip.rs explains. Sizes count
// words. A tile has four bands, each with PLANES words of planes and REST of the other bytes.

// The jobs, then their strips.
@group(0) @binding(0) var<storage, read> strips: array<u32>;
// Where the terms of each word of a tile start; then each term: a word of the strip times 32 plus
// its rotation, and the bits to keep.
@group(0) @binding(1) var<storage, read> moves: array<u32>;
@group(0) @binding(2) var<storage, read_write> bank: array<u32>;

const BLOCK = PLANES + REST;

struct Job {
    format: u32,
    source: u32,
    destination: u32,
    tiles: u32,
    // Tiles in one strip.
    blocks: u32,
    band: u32,
}

fn job_at(index: u32) -> Job {
    let i = index * 6u;
    return Job(strips[i], strips[i + 1u], strips[i + 2u], strips[i + 3u], strips[i + 4u], strips[i + 5u]);
}

fn gather(tile: u32, word: u32) -> u32 {
    var value = 0u;
    for (var term = moves[word]; term < moves[word + 1u]; term += 2u) {
        let bits = strips[tile + moves[term] / 32u];
        let rotation = moves[term] % 32u;
        value |= ((bits >> rotation) | (bits << ((32u - rotation) % 32u))) & moves[term + 1u];
    }
    return value;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let job = job_at(group.y);
    if job.format != FORMAT {
        return;
    }
    for (var tile = group.x; tile < job.tiles; tile += groups.x) {
        let block = tile % job.blocks;
        for (var word = thread; word < 4u * BLOCK; word += THREADS) {
            let band = job.destination + (tile / job.blocks * 4u + word / BLOCK) * job.band;
            let i = word % BLOCK;
            let among_rest = job.blocks * PLANES + block * REST + i - PLANES;
            let at = band + select(among_rest, block * PLANES + i, i < PLANES);
            bank[at] = gather(job.source + tile * 4u * BLOCK, word);
        }
    }
}
