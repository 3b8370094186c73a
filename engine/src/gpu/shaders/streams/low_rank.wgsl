// Between the two products of a low-rank connection: SiLU, and each row's `spread` if it WRITES.

// For each row RANK values and then, after padding, any logits of `spread`.
@group(0) @binding(2) var<storage, read> projected: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

const RANK_PITCH = (RANK + 31u) / 32u * 32u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let first = id.y * (RANK_PITCH + 32u * WRITES);
    if id.x < RANK_PITCH {
        let value = projected[first + min(id.x, RANK - 1u)] / f32(STREAMS);
        output[id.y * RANK_PITCH + id.x] = select(0.0, value * sigmoid(value), id.x < RANK);
    }
    if WRITES == 1u && id.x < STREAMS {
        let logit = projected[first + RANK_PITCH + id.x] / f32(STREAMS);
        weights[id.y * WEIGHTS_PITCH + id.x] = 2.0 * sigmoid(logit);
    }
}
