// Routes that each workgroup finds from the router's logits, which costs less than a dispatch to
// find them once. One workgroup writes a token's routes down for the kernels that follow.

@group(0) @binding(5) var<storage, read_write> routes: array<Route>;
@group(0) @binding(6) var<storage, read> logits: array<f32>;
@group(0) @binding(7) var<storage, read> expert_terms: array<f32>;

var<workgroup> own_expert: u32;

fn keep_routes(thread: u32, slot: u32) {
    if thread < TEAM && slot % ROUTES == 0u {
        write_routes(thread, slot / ROUTES);
    }
}

fn expert_of(thread: u32, slot: u32) -> u32 {
    if thread < TEAM {
        own_expert = expert_at(thread, slot / ROUTES, slot % ROUTES);
    }
    workgroupBarrier();
    return own_expert;
}
