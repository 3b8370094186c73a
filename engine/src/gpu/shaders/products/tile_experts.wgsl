// The tiles of the experts' up or down products, as `schedule.wgsl` dealt them out. Both write one
// row per route.

@group(0) @binding(5) var<storage, read> tiles: array<vec4u>;
@group(0) @binding(6) var<storage, read> slots: array<u32>;

fn source(token: u32) -> u32 {
    return select(slots[token], slots[token] / product.routes_per_token, WHICH == UP);
}

fn destination(token: u32) -> u32 {
    return slots[token];
}

fn start(group: vec3u, thread: u32, worker: u32) {
    let dealt = tiles[group.x];
    let column = group.y * COLUMNS;
    let rows = expert_matrix(dealt.x, WHICH).rows;
    if dealt.z == 0u || column >= rows {
        return;
    }
    let matrix = expert_matrix(dealt.x, select(GATE, WHICH, thread < COLUMNS));
    let line = Line(matrix, min(column + thread % COLUMNS, rows - 1u));
    run(Job(line, dealt.y, dealt.z, column, rows, WHICH == UP), thread, worker);
}
