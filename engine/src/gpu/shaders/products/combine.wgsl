// Sums each token's routes, in their order, from the tiled down product's row per route.

@group(0) @binding(3) var<storage, read> input: array<f32>;
@group(0) @binding(4) var<storage, read> routes: array<Route>;
@group(0) @binding(5) var<storage, read> widths: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= product.input_stride {
        return;
    }
    var sum = 0.0;
    for (var taken = 0u; taken < product.routes_per_token; taken++) {
        let slot = id.y * product.routes_per_token + taken;
        let term = routes[slot].weight * input[slot * product.input_stride + id.x];
        sum += select(0.0, term, widths[slot] > 0u);
    }
    emit(id.y, id.x, sum);
}
