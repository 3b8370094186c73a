// A workgroup normalises one group of one row in place.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let run = inner() / settings.groups;
    let start = group.y * settings.base.output_stride + group.x * run;
    var squares = 0.0;
    for (var i = thread; i < run; i += THREADS) {
        squares += output[start + i] * output[start + i];
    }
    let factor = norm_factor(reduce(thread, vec4f(squares), false).x, run, settings.epsilon);
    for (var i = thread; i < run; i += THREADS) {
        output[start + i] *= factor * constants[settings.gain + group.x * run + i];
    }
}
