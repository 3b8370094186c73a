// Puts together what attention over latents takes: each row's HEADS queries, and then its key.
// Each has RANK values in the latent's space, ROPE values that are still to be rotated, and zeros
// up to SIZE.

// The projections, of which the latent's is at `latent.start`.
@group(0) @binding(0) var<storage, read> projected: array<f32>;
// The heads' own queries, PLAIN and then ROPE values each, and their images in the latent's space.
// Both are padded head by head.
@group(0) @binding(1) var<storage, read> queries: array<f32>;
@group(0) @binding(2) var<storage, read> absorbed: array<f32>;
@group(0) @binding(3) var<storage, read> gain: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

struct Latent {
    start: u32,
    stride: u32,
    epsilon: f32,
}

var<immediate> latent: Latent;

const QUERY_PITCH = (PLAIN + ROPE + 31u) / 32u * 32u;
const ABSORBED_PITCH = (RANK + 31u) / 32u * 32u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let is_key = group.x == HEADS;
    let own = group.y * latent.stride + latent.start;
    let head = group.y * HEADS + group.x;
    var factor = 1.0;
    if is_key {
        var squares = 0.0;
        for (var i = thread; i < RANK; i += THREADS) {
            squares += projected[own + i] * projected[own + i];
        }
        factor = norm_factor(reduce(thread, vec4f(squares), false).x, RANK, latent.epsilon);
    }
    for (var i = thread; i < SIZE; i += THREADS) {
        var value = 0.0;
        if i < RANK && is_key {
            value = projected[own + i] * factor * gain[i];
        } else if i < RANK {
            value = absorbed[head * ABSORBED_PITCH + i];
        } else if i < RANK + ROPE && is_key {
            value = projected[own + i];
        } else if i < RANK + ROPE {
            value = queries[head * QUERY_PITCH + PLAIN + i - RANK];
        }
        output[(group.y * (HEADS + 1u) + group.x) * SIZE + i] = value;
    }
}
