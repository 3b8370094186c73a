// Adds scaled rows to the residual: its own row to each, or, when ROUTED, the weighted rows of its
// experts, which is the post-reduce term.

@group(0) @binding(0) var<storage, read> rows: array<vec4f>;
@group(0) @binding(1) var<storage, read> routes: array<Route>;
@group(0) @binding(2) var<storage, read_write> residual: array<vec4f>;

struct Add {
    start: u32,
    stride: u32,
    routes_per_token: u32,
    scale: f32,
}

var<immediate> add: Add;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let vectors = add.stride / 4u;
    if id.x >= vectors {
        return;
    }
    var sum = vec4f();
    if ROUTED == 1u {
        for (var taken = 0u; taken < add.routes_per_token; taken++) {
            let route = routes[id.y * add.routes_per_token + taken];
            sum += route.weight * rows[route.expert * vectors + id.x];
        }
    } else {
        sum = rows[id.y * vectors + id.x];
    }
    residual[add.start / 4u + id.y * vectors + id.x] += add.scale * sum;
}
