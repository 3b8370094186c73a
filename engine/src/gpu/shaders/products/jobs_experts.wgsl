// The jobs of the experts' up or down products, as `schedule.wgsl` dealt them out. Both write one
// row per route.

@group(0) @binding(5) var<storage, read> tiles: array<vec4u>;
@group(0) @binding(6) var<storage, read> slots: array<u32>;

fn job_of(group: vec3u) -> Job {
    let dealt = tiles[group.y];
    let column = group.x * COLUMNS;
    let rows = expert_matrix(dealt.x, WHICH).rows;
    return Job(dealt.x, dealt.y, select(0u, dealt.z, column < rows), column, rows, WHICH == UP);
}

fn line_of(job: Job, column: u32, is_gate: bool) -> Line {
    return Line(expert_matrix(job.expert, select(WHICH, GATE, is_gate)), column);
}

fn source(job: Job, token: u32) -> u32 {
    let slot = slots[job.first + token];
    return select(slot, slot / product.routes_per_token, WHICH == UP);
}

fn destination(job: Job, token: u32) -> u32 {
    return slots[job.first + token];
}
