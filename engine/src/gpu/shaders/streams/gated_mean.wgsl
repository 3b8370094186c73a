// A block's input: the mean of the normalised streams, each times the sigmoid of its gate.

@group(0) @binding(2) var<storage, read> normalized: array<f32>;
@group(0) @binding(3) var<storage, read> gates: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= HIDDEN_PITCH {
        return;
    }
    var sum = 0.0;
    for (var s = 0u; s < STREAMS; s++) { // unrolled
        let at = id.y * PITCH + s * HIDDEN + min(id.x, HIDDEN - 1u);
        sum += normalized[at] * sigmoid(gates[at]);
    }
    output[id.y * HIDDEN_PITCH + id.x] = select(0.0, sum / f32(STREAMS), id.x < HIDDEN);
}
