// What all matrix products share. Strides and starts count floats.

// Each row's bias, and the scale that fits its weights to f16.
@group(0) @binding(1) var<storage, read> row_terms: array<vec2f>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

struct Product {
    // The matrices of a dense product, whose outputs lie side by side.
    first: vec4u,
    second: vec4u,
    third: vec4u,
    input_start: u32,
    input_stride: u32,
    output_start: u32,
    output_stride: u32,
    tokens: u32,
    routes_per_token: u32,
    scale: f32,
    accumulate: u32,
    norm_width: u32,
    epsilon: f32,
    // The gate's sigmoid takes `linear * g + cubic * g^3`, which covers Swish and tanh-GELU.
    linear: f32,
    cubic: f32,
    limit: f32,
    offset: f32,
    biased: u32,
    // If not 0, all experts are like the first, whose matrices are above, and this far apart.
    expert_stride: u32,
    // In a dense product of several heads, each takes an input row of its own. Earlier banks have
    // computed some of their rows.
    heads: u32,
    head_rows: u32,
    earlier_rows: u32,
}

var<immediate> product: Product;

// An expert's matrices in its bank's table. One that is not in the bank has no rows.
const GATE = 0u;
const UP = 1u;
const DOWN = 2u;

fn expert_matrix(expert: u32, which: u32) -> Matrix {
    if product.expert_stride == 0u {
        return matrix_at(expert * 3u + which);
    }
    // Reading the table would take as long as reading the weights that it points to.
    let later = select(product.third, product.second, which == UP);
    let entry = select(later, product.first, which == GATE);
    return matrix_from(entry + expert * vec4u(product.expert_stride, 0u, 0u, dense_rows()));
}

fn dense_rows() -> u32 {
    return product.first.y + product.second.y + product.third.y;
}

// The row of the input that a token's output `row` is made from.
fn dense_source(token: u32, row: u32, by_heads: bool) -> u32 {
    if !by_heads {
        return token;
    }
    return token * product.heads + (product.earlier_rows + row) / product.head_rows;
}

fn dense_line(row: u32) -> Line {
    let later = select(product.third, product.second, row < product.first.y + product.second.y);
    let matrix = matrix_from(select(later, product.first, row < product.first.y));
    return Line(matrix, row - matrix.first_row);
}

fn terms_of(line: Line) -> vec2f {
    return row_terms[line.matrix.first_row + line.row];
}

fn gated_product(gate: f32, up: f32) -> f32 {
    let g = min(gate, product.limit);
    let u = clamp(up, -product.limit, product.limit) + product.offset;
    return g * sigmoid(g * (product.linear + product.cubic * g * g)) * u;
}

fn relu_squared(up: f32) -> f32 {
    return max(up, 0.0) * max(up, 0.0);
}

fn emit(row: u32, column: u32, value: f32) {
    let at = product.output_start + row * product.output_stride + column;
    var result = value * product.scale;
    if product.accumulate != 0u {
        result += output[at];
    }
    output[at] = result;
}
