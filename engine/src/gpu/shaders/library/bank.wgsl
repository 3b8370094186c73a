// Reading a bank of weights; bank.rs describes the layout.
//
// A chunk is 32 consecutive values of a row, and a part is its index in its block. A format has
//   NAME_fetch(block, part) -> Packed    which only loads, so that it can run ahead, and
//   NAME_decode(packed, part) -> Chunk.
// The host writes `fetch` and `decode`, which choose among the formats of the bank.

@group(0) @binding(0) var<storage, read> weights: array<vec4u>;

const BAND = 8u;
const NIBBLES = vec4u(0x0f0f0f0fu);
const LOW_BITS = vec4u(0x01010101u);

alias Packed = array<vec4u, 8>;
alias Chunk = array<vec4f, 8>;

struct Matrix {
    start: u32,
    rows: u32,
    chunks: u32,
    format: u32,
    // Where its rows begin among all rows of the bank.
    first_row: u32,
}

// One row of one matrix.
struct Line {
    matrix: Matrix,
    row: u32,
}

struct Block {
    // In vectors.
    planes: u32,
    // In bytes.
    rest: u32,
}

fn matrix_from(entry: vec4u) -> Matrix {
    return Matrix(entry.x, entry.y, entry.z >> 8u, entry.z & 255u, entry.w);
}

fn matrix_at(index: u32) -> Matrix {
    return matrix_from(weights[index]);
}

fn block_at(line: Line, chunk: u32, parts: u32, planes: u32, rest: u32) -> Block {
    let blocks = line.matrix.chunks / parts * BAND;
    let band_size = blocks * planes + (blocks * rest + 15u) / 16u;
    let band = line.matrix.start + line.row / BAND * band_size;
    let rests = (band + blocks * planes) * 16u;
    let block = chunk / parts * BAND;
    let row = line.row % BAND;
    return Block(band + block * planes + row, rests + (block + row) * rest);
}

// Sixteen bytes of a block.
fn plane(block: Block, index: u32) -> vec4u {
    return weights[block.planes + index * BAND];
}

fn plane_word(block: Block, index: u32, word: u32) -> u32 {
    return weights[block.planes + index * BAND][word];
}

// Counts through all the planes.
fn block_word(block: Block, word: u32) -> u32 {
    return plane_word(block, word / 4u, word % 4u);
}

// The byte or aligned pair at `offset` among those that fill no plane, in the low bits.
fn rest(block: Block, offset: u32) -> u32 {
    let at = block.rest + offset;
    return weights[at / 16u][at / 4u % 4u] >> (at % 4u * 8u);
}

fn low_half(word: u32) -> f32 {
    return unpack2x16float(word).x;
}

// Spreads sixteen bits over sixteen bytes.
fn spread(bits: u32) -> vec4u {
    return (((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u)) * 0x00204081u) & LOW_BITS;
}

// `byte * scale + offset` for a word's bytes. They stay in their places, which saves the shifts.
fn bytes(word: u32, scale: f32, offset: f32) -> vec4f {
    let in_place = vec4f(vec4u(word) & vec4u(0xffu, 0xff00u, 0xff0000u, 0xff000000u));
    return fma(in_place, scale * vec4f(1.0, 0x1p-8, 0x1p-16, 0x1p-24), vec4f(offset));
}

// `byte * scale + offset` for two runs of sixteen bytes, each with its own scale and offset.
fn affine(first: vec4u, second: vec4u, scale: vec2f, offset: vec2f) -> Chunk {
    var values: Chunk;
    for (var i = 0u; i < 4u; i++) { // unrolled
        values[i] = bytes(first[i], scale.x, offset.x);
        values[i + 4u] = bytes(second[i], scale.y, offset.y);
    }
    return values;
}

// `(byte - zero) * scale`.
fn centred(first: vec4u, second: vec4u, scale: vec2f, zero: f32) -> Chunk {
    return affine(first, second, scale, -zero * scale);
}

// The scale and offset of one part of a Q4_K or Q5_K block, from its first plane.
fn k_scales(header: vec4u, part: u32) -> vec2f {
    let early = header.yz & vec2u(0x3f3f3f3fu);
    let late = (vec2u(header.w, header.w >> 4u) & NIBBLES.xy)
        | ((header.yz >> vec2u(2u)) & vec2u(0x30303030u));
    let six_bits = (select(late, early, part < 4u) >> vec2u(part % 4u * 8u)) & vec2u(255u);
    return unpack2x16float(header.x) * vec2f(six_bits) * vec2f(1.0, -1.0);
}

// The levels of IQ4_NL and IQ4_XS, plus 128, for the low nibble of each byte.
fn nonlinear_levels(nibbles: vec4u) -> vec4u {
    var levels = vec4u();
    for (var i = 0u; i < 4u; i++) { // unrolled
        let code = nibbles >> vec4u(i * 8u);
        let odd = (code & vec4u(4u)) != vec4u();
        let negative = select(vec4u(0x3f2d1801u), vec4u(0x766a5d4fu), odd);
        let positive = select(vec4u(0xa6998d81u), vec4u(0xf1d9c5b5u), odd);
        let four = select(negative, positive, (code & vec4u(8u)) != vec4u());
        levels |= ((four >> ((code & vec4u(3u)) * 8u)) & vec4u(255u)) << vec4u(i * 8u);
    }
    return levels;
}

// Twice the float in each byte's low nibble, plus 15. Magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
fn float4_doubled(codes: vec4u) -> vec4u {
    let above_four = codes & (((codes >> vec4u(2u)) & LOW_BITS) * 3u);
    let seven = above_four & (above_four >> vec4u(1u)) & LOW_BITS;
    let magnitude = (codes & (LOW_BITS * 7u)) + above_four + seven * 2u;
    let negative = ((codes >> vec4u(3u)) & LOW_BITS) * 15u;
    return (magnitude ^ negative) + (negative ^ NIBBLES);
}

// Four 8-bit floats. An f16 with the same bits of exponent is 256 times smaller.
fn e4m3(word: u32) -> vec4f {
    let tops = vec2u(word << 8u, word);
    let halves = ((tops >> vec2u(1u)) & vec2u(0x3f803f80u)) | (tops & vec2u(0x80008000u));
    return from_halves(halves).xzyw * 256.0;
}

// A chunk of NVFP4, whose two scales are the low bytes of `codes`. Their NaN counts as 0.
fn nvfp4_values(nibbles: vec4u, codes: u32, factor: f32) -> Chunk {
    let stored = e4m3(codes & 0x7f7fu).xy;
    let scales = select(stored, vec2f(), stored > vec2f(448.0)) * (0.5 * factor);
    let low = float4_doubled(nibbles);
    let high = float4_doubled(nibbles >> vec4u(4u));
    return centred(vec4u(low.xy, high.xy), vec4u(low.zw, high.zw), scales, 15.0);
}
