// A workgroup is one team, and finds one token's routes.

@group(0) @binding(0) var<storage, read_write> routes: array<Route>;
@group(0) @binding(1) var<storage, read> logits: array<f32>;
@group(0) @binding(2) var<storage, read> expert_terms: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    write_routes(thread, group.x);
}
