// A tile's arithmetic with cooperative matrices. A subgroup has FRAGMENTS times 16 lines, for all
// tokens. If subgroups are smaller than they might be, the extra ones repeat work.

alias Tokens = coop_mat16x16<f16, A>;
alias Weights = coop_mat16x16<f16, B>;
alias Sum = coop_mat16x16<f32, C>;
alias Sums = array<array<Sum, FRAGMENTS>, ROUNDS>;

var<workgroup> tile: array<vec4<f16>, 2u * STAGED>;
var<workgroup> results: array<vec4f, ROUND * RESULT_PITCH>;

fn put(at: u32, eight: vec4u) {
    tile[2u * at] = bitcast<vec4<f16>>(eight.xy);
    tile[2u * at + 1u] = bitcast<vec4<f16>>(eight.zw);
}

fn spilled(at: u32, index: u32) -> f32 {
    return results[at][index];
}

fn first_line(subgroup: u32) -> u32 {
    return subgroup * FRAGMENTS * 16u % THREADS;
}

fn multiply(sums: ptr<function, Sums>, subgroup: u32) {
    let lines = first_line(subgroup) * PITCH;
    for (var d = 0u; d < DEPTH; d++) { // unrolled
        for (var h = 0u; h < 2u; h++) { // unrolled
            const k = d * 4u + h * 2u;
            var w: array<Weights, FRAGMENTS>;
            for (var f = 0u; f < FRAGMENTS; f++) { // unrolled
                w[f] = coopLoad<Weights>(&tile[2u * (lines + f * 16u * PITCH + k)], 2u * PITCH);
            }
            for (var round = 0u; round < ROUNDS; round++) { // unrolled
                let at = 2u * (STAGED_TOKENS + round * ROUND * PITCH + k);
                let x = coopLoadT<Tokens>(&tile[at], 2u * PITCH);
                for (var f = 0u; f < FRAGMENTS; f++) { // unrolled
                    (*sums)[round][f] = coopMultiplyAdd(x, w[f], (*sums)[round][f]);
                }
            }
        }
    }
}

fn spill(sums: ptr<function, Sums>, subgroup: u32, round: u32) {
    let at = first_line(subgroup) / 4u;
    for (var f = 0u; f < FRAGMENTS; f++) { // unrolled
        coopStoreT((*sums)[round][f], &results[at + f * 4u], RESULT_PITCH);
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    start(group, thread, subgroup);
}
