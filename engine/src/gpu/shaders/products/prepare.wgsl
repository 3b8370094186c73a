// Makes a product's input from a row of floats: NORMED or not, and as floats or, for a tiled
// product, as HALVES with the scale that undoes their fit. RAGGED rows have widths of their own.
//
// For `mma_product.wgsl` halves are INTERLEAVED, and padded with zeros to its strides: each step has
// every other chunk, with the same vector of its four chunks side by side.

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read> gain: array<vec4f>;
@group(0) @binding(2) var<storage, read> widths: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4u>;
@group(0) @binding(4) var<storage, read_write> half_scales: array<f32>;

struct Prepare {
    start: u32,
    stride: u32,
    norm_width: u32,
    epsilon: f32,
}

var<immediate> prepare: Prepare;

fn gained(start: u32, index: u32) -> vec4f {
    if NORMED == 1u {
        return input[start + index] * gain[index];
    }
    return input[start + index];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let start = (prepare.start + row * prepare.stride) / 4u;
    var vectors = prepare.stride / 4u;
    if RAGGED == 1u {
        vectors = widths[row] / 4u;
    }
    var squares = vec4f();
    var largest = vec4f();
    for (var i = thread; i < vectors; i += THREADS) {
        squares += input[start + i] * input[start + i];
        largest = max(largest, abs(gained(start, i)));
    }
    var factor = 1.0;
    if NORMED == 1u {
        let total = reduce(thread, vec4f(sum4(squares)), false).x;
        factor = norm_factor(total, prepare.norm_width, prepare.epsilon);
    }
    if HALVES == 0u {
        for (var i = thread; i < vectors; i += THREADS) {
            output[row * (prepare.stride / 4u) + i] = bitcast<vec4u>(gained(start, i) * factor);
        }
        return;
    }
    let scale = half_scale(reduce(thread, vec4f(max4(largest)), true).x);
    const UNIT = select(1u, 32u, INTERLEAVED == 1u);
    let first = row * ((prepare.stride / 8u + UNIT - 1u) / UNIT * UNIT);
    for (var i = thread; i < (vectors / 2u + UNIT - 1u) / UNIT * UNIT; i += THREADS) {
        var four = vec4f();
        var more = vec4f();
        if i < vectors / 2u {
            four = gained(start, 2u * i) * scale;
            more = gained(start, 2u * i + 1u) * scale;
        }
        if INTERLEAVED == 1u {
            let place = i / 4u % 2u * 16u + i % 4u * 4u + i / 8u % 4u;
            output[first + i / 32u * 32u + place] = to_halves(four.xzyw, more.xzyw);
        } else {
            output[first + i] = to_halves(four, more);
        }
    }
    if thread == 0u {
        half_scales[row] = factor * undo(scale);
    }
}
