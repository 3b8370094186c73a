// A workgroup computes LINES bands of one token's output, summed over its routes. Each route gets
// a team of lanes.

@group(0) @binding(5) var<storage, read> routes: array<Route>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = group.y;
    let row = group.x * LINES * BAND + thread % BAND;
    let lane = thread / BAND;
    let team = max(LANES / product.routes_per_token, 1u);
    var sums = Sums();
    var lines: Lines;
    for (var done = 0u; done < product.routes_per_token; done += LANES) {
        let place = done + lane / team;
        let slot = token * product.routes_per_token + min(place, product.routes_per_token - 1u);
        let route = routes[slot];
        var down = expert_matrix(route.expert, DOWN);
        down.chunks *= u32(place < product.routes_per_token);
        for (var i = 0u; i < LINES; i++) { // unrolled
            lines[i] = Line(down, row + i * BAND);
        }
        sums.dots += route.weight * multiply(thread, lines, slot, lane % team, team).dots;
    }
    let values = finish(thread, lines, sums);
    if thread < BAND {
        for (var i = 0u; i < LINES; i++) { // unrolled
            emit(token, row + i * BAND, values[i]);
        }
    }
}
