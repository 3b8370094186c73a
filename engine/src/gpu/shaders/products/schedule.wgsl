// Sorts routes by expert and deals them into tiles, in one workgroup. The order depends on timing,
// but no result does: a token's sums are the same anywhere in any tile.

@group(0) @binding(0) var<storage, read> table: array<vec4u>;
@group(0) @binding(1) var<storage, read> routes: array<Route>;
// The expert, the first of its sorted slots, and their number.
@group(0) @binding(2) var<storage, read_write> tiles: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> slots: array<u32>;
// Each route's intermediate width, which is 0 if its expert is not in the bank.
@group(0) @binding(4) var<storage, read_write> widths: array<u32>;

struct Schedule {
    slots: u32,
    tiles: u32,
    tile_tokens: u32,
}

var<immediate> schedule: Schedule;
// First each expert's count of routes, then where its next one goes.
var<workgroup> cursors: array<atomic<u32>, EXPERTS>;
var<workgroup> slots_dealt: atomic<u32>;
var<workgroup> tiles_dealt: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&cursors[expert], 0u);
    }
    if thread == 0u {
        atomicStore(&slots_dealt, 0u);
        atomicStore(&tiles_dealt, 0u);
    }
    workgroupBarrier();
    for (var slot = thread; slot < schedule.slots; slot += THREADS) {
        let expert = routes[slot].expert;
        let width = table[expert * 3u + 1u].y;
        widths[slot] = width;
        atomicAdd(&cursors[expert], min(width, 1u));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let count = atomicLoad(&cursors[expert]);
        let first = atomicAdd(&slots_dealt, count);
        atomicStore(&cursors[expert], first);
        let size = schedule.tile_tokens;
        let tile = atomicAdd(&tiles_dealt, (count + size - 1u) / size);
        for (var i = 0u; i * size < count; i++) {
            tiles[tile + i] = vec4u(expert, first + i * size, min(count - i * size, size), 0u);
        }
    }
    workgroupBarrier();
    for (var tile = atomicLoad(&tiles_dealt) + thread; tile < schedule.tiles; tile += THREADS) {
        tiles[tile] = vec4u();
    }
    for (var slot = thread; slot < schedule.slots; slot += THREADS) {
        if widths[slot] > 0u {
            slots[atomicAdd(&cursors[routes[slot].expert], 1u)] = slot;
        }
    }
}
