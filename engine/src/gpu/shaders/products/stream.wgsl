// The product for few rows, in which sums stay in registers while the weights stream past once.
//
// Eight neighbouring threads take the rows of a band, so that they read weights side by side and
// the same input, of which each loads an eighth. Such an eight is a lane; the lanes share out the
// chunks. A thread works on up to four LINES at once. With SWAPS, a lane lies within a subgroup.

@group(0) @binding(3) var<storage, read> input: array<vec4f>;
@group(0) @binding(4) var<storage, read> gain: array<vec4f>;

const LANES = THREADS / BAND;
// A lane's inputs, and then the sums of each sixteen. The odd pitch also spreads the lanes over the
// memory's banks.
const PITCH = BAND + 1u;
const BUFFER = LANES * PITCH;

alias Lines = array<Line, LINES>;

struct Sums {
    dots: vec4f,
    // Of the input, when it is NORMED on the way.
    squares: f32,
}

// Two buffers of the lanes' inputs, and in the end of their sums. Taking them in turn saves a barrier.
var<workgroup> exchange: array<vec4f, 2u * BUFFER>;
var<private> buffer: u32 = 0u;
// Of the threads' inputs.
var<workgroup> squares: array<f32, THREADS>;

// Shares a thread's `x` with its lane, and gives all of the lane's. Takes the whole workgroup.
fn share_input(thread: u32, x: vec4f) -> Operand {
    let own = buffer + thread / BAND * PITCH;
    buffer = BUFFER - buffer;
    exchange[own + thread % BAND] = x;
    if SWAPS == 1u {
        var sum = sum4(x);
        sum += bitcast<f32>(swap(bitcast<u32>(sum), 1u));
        sum += bitcast<f32>(swap(bitcast<u32>(sum), 2u));
        let second = bitcast<f32>(swap(bitcast<u32>(sum), 4u));
        if thread % BAND == 0u {
            exchange[own + BAND] = vec4f(sum, second, 0.0, 0.0);
        }
    }
    workgroupBarrier();
    var operand: Operand;
    for (var j = 0u; j < 8u; j++) { // unrolled
        operand.inputs[j] = exchange[own + j];
        operand.sums[j / 4u] += sum4(operand.inputs[j]);
    }
    if SWAPS == 1u {
        operand.sums = exchange[own + BAND].xy;
    }
    return operand;
}

// The products of `lines` with a row of the input, over chunks `first`, `first + step` and so on.
// Takes the whole workgroup, with one `step`.
fn multiply(thread: u32, lines: Lines, row: u32, first: u32, step: u32) -> Sums {
    let start = (product.input_start + row * product.input_stride) / 4u;
    var sums = Sums();
    for (var done = 0u; done < product.input_stride / 32u; done += step) {
        let chunk = done + first;
        let busy = chunk < lines[0].matrix.chunks;
        // The barrier in `share_input` also keeps a compiler from moving each load to its use, where
        // their latencies would add up.
        var packed: array<Packed, LINES>;
        var x = vec4f();
        if busy {
            for (var i = 0u; i < LINES; i++) { // unrolled
                packed[i] = fetch(lines[i], chunk);
            }
            let at = chunk * 8u + thread % BAND;
            x = input[start + at];
            if NORMED == 1u {
                sums.squares += dot(x, x);
                x *= gain[at];
            }
        }
        let operand = share_input(thread, x);
        if busy {
            for (var i = 0u; i < LINES; i++) { // unrolled
                sums.dots[i] += decode(lines[i], packed[i], chunk, operand);
            }
        }
    }
    return sums;
}

// Sums over the lanes, finishes the norm and adds the biases. The first lane gets the result.
fn finish(thread: u32, lines: Lines, sums: Sums) -> vec4f {
    const FEWER = min(THREADS, 64u);
    let own = buffer + thread;
    exchange[own] = sums.dots;
    if NORMED == 1u {
        squares[thread] = sums.squares;
    }
    workgroupBarrier();
    if THREADS > FEWER {
        if thread < FEWER {
            var some = sums;
            for (var at = FEWER; at < THREADS; at += FEWER) {
                some.dots += exchange[own + at];
                if NORMED == 1u {
                    some.squares += squares[thread + at];
                }
            }
            exchange[own] = some.dots;
            if NORMED == 1u {
                squares[thread] = some.squares;
            }
        }
        workgroupBarrier();
    }
    var values = vec4f();
    if thread >= BAND {
        return values;
    }
    for (var at = 0u; at < FEWER; at += BAND) {
        values += exchange[own + at];
    }
    if NORMED == 1u {
        var all = vec4f();
        for (var at = 0u; at < FEWER; at += 4u) {
            all += vec4f(squares[at], squares[at + 1u], squares[at + 2u], squares[at + 3u]);
        }
        values *= norm_factor(sum4(all), product.norm_width, product.epsilon);
    }
    if product.biased != 0u {
        for (var i = 0u; i < LINES; i++) { // unrolled
            values[i] += terms_of(lines[i]).x;
        }
    }
    return values;
}

// What the outputs from `column` on are added to. Read first, it arrives with the weights.
fn earlier_outputs(thread: u32, row: u32, column: u32) -> vec4f {
    var earlier = vec4f();
    if product.accumulate != 0u && thread < BAND {
        for (var i = 0u; i < LINES; i++) { // unrolled
            earlier[i] = output[output_at(row, column + i * BAND)];
        }
    }
    return earlier;
}

fn emit_lines(thread: u32, row: u32, column: u32, earlier: vec4f, values: vec4f) {
    if thread < BAND {
        for (var i = 0u; i < LINES; i++) { // unrolled
            output[output_at(row, column + i * BAND)] = earlier[i] + values[i] * product.scale;
        }
    }
}
