// Routes that are already in memory.

@group(0) @binding(5) var<storage, read> routes: array<Route>;

fn expert_of(thread: u32, slot: u32, leads: bool) -> u32 {
    return routes[slot].expert;
}
