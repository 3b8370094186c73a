// A workgroup normalises and gates one head of one row in place.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let size = settings.head_size;
    let start = group.y * settings.base.output_stride + group.x * size;
    let gates = group.y * settings.base.stride + settings.gates + group.x * size;
    var squares = 0.0;
    for (var i = thread; i < size; i += THREADS) {
        squares += output[start + i] * output[start + i];
    }
    let factor = norm_factor(reduce(thread, vec4f(squares), false).x, size, settings.epsilon);
    for (var i = thread; i < size; i += THREADS) {
        let gate = projected[gates + i];
        output[start + i] *= factor * constants[settings.gain + i] * select(gate, 1.0, SIGMOID == 1u) * sigmoid(gate);
    }
}
