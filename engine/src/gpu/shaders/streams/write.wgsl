// Spreads a block's output over the streams, and leaves zeros in its place. Unless it CARRIES,
// `carry` is the identity.

@group(0) @binding(2) var<storage, read_write> block: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= HIDDEN {
        return;
    }
    let output = block[id.y * HIDDEN_PITCH + id.x];
    block[id.y * HIDDEN_PITCH + id.x] = 0.0;
    let own = id.y * WEIGHTS_PITCH;
    var before: array<f32, STREAMS>;
    for (var i = 0u; i < STREAMS; i++) { // unrolled
        before[i] = streams[stream_at(id.y, i, id.x)];
    }
    for (var j = 0u; j < STREAMS; j++) { // unrolled
        var sum = before[j];
        if CARRIES == 1u {
            sum = 0.0;
            for (var i = 0u; i < STREAMS; i++) { // unrolled
                sum += weights[own + (1u + i) * STREAMS + j] * before[i];
            }
        }
        streams[stream_at(id.y, j, id.x)] = sum + weights[own + j] * output;
    }
}
