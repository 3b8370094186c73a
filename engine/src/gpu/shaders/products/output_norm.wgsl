// Normalises one row of a block's output, adds it to the residual, and leaves zeros in its place.
// The FIRST of two branches is only kept. The SECOND is added to it, and their sum normalised.

// The outputs, and from `places.kept` on the first branch's.
@group(0) @binding(0) var<storage, read_write> outputs: array<vec4f>;
// The gain, then that of the sum of two branches.
@group(0) @binding(1) var<storage, read> gains: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> residual: array<vec4f>;

// Starts and strides count vectors.
struct Places {
    residual: u32,
    kept: u32,
    stride: u32,
    width: u32,
    epsilon: f32,
    joint_epsilon: f32,
    rescale: f32,
}

var<immediate> places: Places;

fn factor_of(thread: u32, row: u32, epsilon: f32) -> f32 {
    var squares = vec4f();
    for (var i = thread; i < places.stride; i += THREADS) {
        squares += outputs[row + i] * outputs[row + i];
    }
    return norm_factor(sum4(reduce(thread, squares, false)), places.width, epsilon);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x * places.stride;
    var factor = factor_of(thread, row, places.epsilon);
    if SECOND == 1u {
        for (var i = thread; i < places.stride; i += THREADS) {
            outputs[row + i] = outputs[row + i] * factor * gains[i] + outputs[places.kept + row + i];
        }
        factor = factor_of(thread, row, places.joint_epsilon);
    }
    for (var i = thread; i < places.stride; i += THREADS) {
        let value = outputs[row + i] * factor * gains[SECOND * places.stride + i];
        outputs[row + i] = vec4f();
        if FIRST == 1u {
            outputs[places.kept + row + i] = value;
        } else {
            let at = places.residual + row + i;
            residual[at] = (residual[at] + value) * places.rescale;
        }
    }
}
