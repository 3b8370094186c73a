// What a workgroup of a product for many rows does: up to TOKENS rows times COLUMNS outputs.
//
// A `jobs_*` file deals them out in `job_of`. It says in `line_of` which weights make a column, and
// in `source` and `destination` which rows a token reads and writes.

// The input as f16, and what each of its rows must be multiplied by.
@group(0) @binding(3) var<storage, read> halves: array<vec4u>;
@group(0) @binding(4) var<storage, read> half_scales: array<f32>;

struct Job {
    expert: u32,
    // The first token, and how many of the tile's are real.
    first: u32,
    tokens: u32,
    // The first output column, and the one past the matrix's last.
    column: u32,
    end: u32,
    activate: bool,
}
