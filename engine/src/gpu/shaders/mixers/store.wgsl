// Writes the step's keys and values to the cache.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    store(thread, group.y, group.x);
}
