// The cache, for a kernel that only reads it, which takes fewer instructions.

@group(0) @binding(3) var<storage, read> cache: array<vec4u>;

fn store(thread: u32, row: u32, kv_head: u32) {}
