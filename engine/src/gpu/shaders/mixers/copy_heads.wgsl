// Copies the heads of each row to another place and pitch, with zeros in any room between them.

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

struct Copy {
    size: u32,
    input_first: u32,
    input_stride: u32,
    input_pitch: u32,
    output_first: u32,
    output_stride: u32,
    output_pitch: u32,
}

var<immediate> copy: Copy;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = group.y * copy.input_stride + copy.input_first + group.x * copy.input_pitch;
    for (var i = thread; i < copy.output_pitch; i += THREADS) {
        let value = select(0.0, input[first + min(i, copy.size - 1u)], i < copy.size);
        output[group.y * copy.output_stride + copy.output_first + group.x * copy.output_pitch + i] = value;
    }
}
