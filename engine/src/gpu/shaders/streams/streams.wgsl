// What the kernels of hyper-connections share. `Connection` has the equations.

// STREAMS streams of HIDDEN values for each row.
@group(0) @binding(0) var<storage, read_write> streams: array<f32>;
// For each row its `spread`, and then its `carry`.
@group(0) @binding(1) var<storage, read_write> weights: array<f32>;

struct Rows {
    // Floats before the first row of `streams`.
    start: u32,
}

var<immediate> rows: Rows;

const WIDTH = STREAMS * HIDDEN;
const PITCH = (WIDTH + 31u) / 32u * 32u;
const HIDDEN_PITCH = (HIDDEN + 31u) / 32u * 32u;
const WEIGHTS_PITCH = (STREAMS * (1u + STREAMS) + 31u) / 32u * 32u;

fn stream_at(row: u32, stream: u32, column: u32) -> u32 {
    return rows.start + row * PITCH + stream * HIDDEN + column;
}
