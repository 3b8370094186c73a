// Decodes a chunk to f16, times a factor. Each four values are in the order 0, 2, 1, 3, in which
// bytes fall out of a word.

alias Operand = f32;
alias Decoded = array<vec4u, 4>;

// Tiny levels are raised as far as one f16 factor can, and the scale makes up the rest.
const SHORTFALL = 512.0;
const LARGEST_SCALE = 65504.0;

fn convert(chunk: Chunk, factor: f32) -> Decoded {
    var halves: Decoded;
    if chunk.is_floats {
        for (var i = 0u; i < 4u; i++) { // unrolled
            halves[i] = to_halves(chunk.floats[2u * i].xzyw * factor, chunk.floats[2u * i + 1u].xzyw * factor);
        }
        return halves;
    }
    let raises = vec2h(tiny_factors(chunk) / SHORTFALL);
    let zero = vec2h(f16(-chunk.zero / SHORTFALL));
    // A run of zeros may have any scale.
    let scales = vec2h(clamp(chunk.scale * (factor * SHORTFALL), vec2f(-LARGEST_SCALE), vec2f(LARGEST_SCALE)));
    let offsets = vec2h(clamp(chunk.offset * factor, vec2f(-LARGEST_SCALE), vec2f(LARGEST_SCALE)));
    for (var i = 0u; i < 8u; i++) { // unrolled
        for (var j = 0u; j < 2u; j++) { // unrolled
            let levels = fma(bitcast<vec2h>(tiny_levels(chunk, i)[j]), vec2h(raises[i / 4u]), zero);
            halves[i / 2u][i % 2u * 2u + j] = bitcast<u32>(fma(levels, vec2h(scales[i / 4u]), vec2h(offsets[i / 4u])));
        }
    }
    return halves;
}
