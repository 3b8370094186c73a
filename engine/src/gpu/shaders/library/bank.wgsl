// Reading a bank of weights; bank.rs describes the layout.
//
// A chunk is 32 consecutive values of a row, and a part is its index in its block. A format has
//   NAME_fetch(block, part) -> Packed    which only loads, so that it can run ahead, and
//   NAME_decode(packed, part) -> Chunk.
// The host writes `fetch` and `decode`, which choose among the formats of the bank. `decode` hands
// the chunk to the `convert` of a `decode_*` file, which makes of it what the kernel needs.

@group(0) @binding(0) var<storage, read> weights: array<vec4u>;

const BAND = 8u;
const NIBBLES = vec4u(0x0f0f0f0fu);
const LOW_BITS = vec4u(0x01010101u);

alias Packed = array<vec4u, 8>;
alias Floats = array<vec4f, 8>;

// Either `floats`, or two runs of sixteen levels that stand for `(level - zero) * scale + offset`.
// A level is `(byte >> shift) & mask`.
struct Chunk {
    is_floats: bool,
    floats: Floats,
    bytes: array<vec4u, 2>,
    shift: vec2u,
    mask: u32,
    zero: f32,
    scale: vec2f,
    offset: vec2f,
}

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

fn of_floats(values: Floats) -> Chunk {
    return Chunk(true, values, array<vec4u, 2>(), vec2u(), 0u, 0.0, vec2f(), vec2f());
}

fn affine(first: vec4u, second: vec4u, scale: vec2f, offset: vec2f) -> Chunk {
    return Chunk(false, Floats(), array(first, second), vec2u(), 255u, 0.0, scale, offset);
}

fn centred(first: vec4u, second: vec4u, scale: vec2f, zero: f32) -> Chunk {
    return Chunk(false, Floats(), array(first, second), vec2u(), 255u, zero, scale, vec2f());
}

// The same with only some bits of each byte, which is cheaper than taking them out beforehand.
fn with_bits(whole: Chunk, shift: vec2u, mask: u32) -> Chunk {
    var chunk = whole;
    chunk.shift = shift;
    chunk.mask = mask;
    return chunk;
}

// The levels of the `index`th word of a chunk as f16: bytes 0 and 2, then 1 and 3. They stay in
// their places, as subnormal numbers, so that nothing has to be converted.
fn tiny_levels(chunk: Chunk, index: u32) -> vec2u {
    let word = chunk.bytes[index / 4u][index % 4u];
    return vec2u(word, word >> 8u) & vec2u((chunk.mask * 0x00010001u) << chunk.shift[index / 4u]);
}

// What turns each run's `tiny_levels` into levels.
fn tiny_factors(chunk: Chunk) -> vec2f {
    return bitcast<vec2f>((vec2u(127u + 24u) - chunk.shift) << vec2u(23u));
}

// The scale and offset of one part of a Q4_K or Q5_K block, from its first plane.
fn k_scales(header: vec4u, part: u32) -> vec2f {
    let early = header.yz & vec2u(0x3f3f3f3fu);
    let late = (vec2u(header.w, header.w >> 4u) & NIBBLES.xy)
        | ((header.yz >> vec2u(2u)) & vec2u(0x30303030u));
    let six_bits = (select(late, early, part < 4u) >> vec2u(part % 4u * 8u)) & vec2u(255u);
    let tiny = unpack2x16float(six_bits.x | (six_bits.y << 16u));
    return unpack2x16float(header.x) * vec2f(0x1p24, -0x1p24) * tiny;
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
