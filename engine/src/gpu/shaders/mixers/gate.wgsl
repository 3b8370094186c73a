// Multiplies each row of attention's output by the sigmoids of its gate.

@group(0) @binding(0) var<storage, read> projected: array<f32>;
@group(0) @binding(1) var<storage, read_write> mixed: array<f32>;

struct Gate {
    // Of the gate in a row of `projected`.
    start: u32,
    projected_stride: u32,
    mixed_stride: u32,
}

var<immediate> gate: Gate;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < gate.mixed_stride {
        let logit = projected[id.y * gate.projected_stride + gate.start + id.x];
        mixed[id.y * gate.mixed_stride + id.x] *= sigmoid(logit);
    }
}
