// Routes that are already in memory.

@group(0) @binding(5) var<storage, read> routes: array<Route>;

fn keep_routes(thread: u32, slot: u32) {}

fn expert_of(thread: u32, slot: u32) -> u32 {
    return routes[slot].expert;
}
