// Decodes a chunk to floats, times a factor.

alias Operand = f32;
alias Decoded = Floats;

fn convert(chunk: Chunk, factor: f32) -> Floats {
    var values = chunk.floats;
    for (var i = 0u; i < 8u; i++) { // unrolled
        if !chunk.is_floats {
            let levels = from_halves(tiny_levels(chunk, i)).xzyw * tiny_factors(chunk)[i / 4u] - chunk.zero;
            values[i] = levels * chunk.scale[i / 4u] + chunk.offset[i / 4u];
        }
        values[i] *= factor;
    }
    return values;
}
