// Decodes a chunk straight into its product with 32 inputs. Levels are multiplied as they are, and
// their scale and offset are applied to the sum.

struct Operand {
    inputs: Floats,
    // Of each sixteen.
    sums: vec2f,
}

alias Decoded = f32;

fn convert(chunk: Chunk, operand: Operand) -> f32 {
    var dots = vec2f();
    for (var i = 0u; i < 8u; i++) { // unrolled
        let weights = select(from_halves(tiny_levels(chunk, i)).xzyw, chunk.floats[i], chunk.is_floats);
        for (var j = 0u; j < 4u; j++) { // unrolled
            dots[i / 4u] = fma(weights[j], operand.inputs[i][j], dots[i / 4u]);
        }
    }
    if chunk.is_floats {
        return dots.x + dots.y;
    }
    return dot(dots * tiny_factors(chunk), chunk.scale) + dot(operand.sums, chunk.offset - chunk.zero * chunk.scale);
}
