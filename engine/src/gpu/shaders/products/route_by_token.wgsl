// A thread weighs the experts that one token's id has chosen.

@group(0) @binding(0) var<storage, read_write> routes: array<Route>;
@group(0) @binding(1) var<storage, read> logits: array<f32>;
@group(0) @binding(2) var<storage, read> expert_terms: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if thread > 0u {
        return;
    }
    let first = group.x * ROUTES;
    var divisor = 1e-20;
    for (var place = 0u; place < TOP_K; place++) {
        divisor += score(group.x, routes[first + place].expert, 0u);
    }
    for (var place = 0u; place < ROUTES; place++) {
        let expert = routes[first + place].expert;
        var weight = select(1.0, sigmoid(logit(group.x, min(expert, LOGITS - 1u))), GATES_SHARED == 1u);
        if place < TOP_K {
            let scale = bitcast<f32>(SCALE_BITS) * expert_terms[EXPERTS + expert];
            weight = score(group.x, expert, 0u) * scale / select(1.0, divisor, NORMALIZE == 1u);
        }
        routes[first + place].weight = weight;
    }
}
