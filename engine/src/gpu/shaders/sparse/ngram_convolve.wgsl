// Adds a dilated causal convolution of `input`, after SiLU, to the streams. Its TAPS rows of WIDTH
// follow three gains in `constants`.

@group(0) @binding(5) var<storage, read_write> streams: array<f32>;

const PITCH = (WIDTH + 31u) / 32u * 32u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= WIDTH {
        return;
    }
    let span = span_of(id.y);
    let position = position_of(id.y);
    var sum = 0.0;
    for (var back = 0u; back < TAPS && back * DILATION <= position; back++) {
        let place = recent_place(span, position - back * DILATION, 0u, (TAPS - 1u) * DILATION, PITCH);
        sum += constants[(2u + TAPS - back) * WIDTH + id.x] * recent_value(place, id.x);
    }
    streams[id.y * PITCH + id.x] += sum * sigmoid(sum);
}
