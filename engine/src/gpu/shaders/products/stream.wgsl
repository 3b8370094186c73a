// The product for few rows, in which sums stay in registers while the weights stream past once.
//
// Eight neighbouring threads take the rows of a band, so that they read weights side by side and
// the same input, of which each loads an eighth. Such an eight is a lane; the lanes share out the
// chunks. A thread works on up to four LINES at once.

@group(0) @binding(3) var<storage, read> input: array<vec4f>;
@group(0) @binding(4) var<storage, read> gain: array<vec4f>;

const LANES = THREADS / BAND;
// The odd pitch spreads the lanes' inputs over the memory's banks.
const PITCH = BAND + 1u;

alias Lines = array<Line, LINES>;

struct Sums {
    dots: vec4f,
    // Of the input, when it is NORMED on the way.
    squares: f32,
}

// The lanes' inputs, and in the end their sums.
var<workgroup> exchange: array<vec4f, LANES * PITCH>;
// The sums of the threads' inputs, and in the end of their squares.
var<workgroup> squares: array<f32, THREADS>;

// The products of `lines` with a row of the input, over chunks `first`, `first + step` and so on.
// Takes the whole workgroup, with one `step`.
fn multiply(thread: u32, lines: Lines, row: u32, first: u32, step: u32) -> Sums {
    let start = (product.input_start + row * product.input_stride) / 4u;
    let own = thread / BAND * PITCH;
    var sums = Sums();
    for (var done = 0u; done < product.input_stride / 32u; done += step) {
        let chunk = done + first;
        let busy = chunk < lines[0].matrix.chunks;
        // The barrier also keeps a compiler from moving each load to its use, where their
        // latencies would add up.
        var packed: array<Packed, LINES>;
        if busy {
            for (var i = 0u; i < LINES; i++) { // unrolled
                packed[i] = fetch(lines[i], chunk);
            }
            let at = chunk * 8u + thread % BAND;
            var x = input[start + at];
            if NORMED == 1u {
                sums.squares += dot(x, x);
                x *= gain[at];
            }
            exchange[own + thread % BAND] = x;
            squares[thread] = sum4(x);
        }
        workgroupBarrier();
        if busy {
            var operand: Operand;
            for (var j = 0u; j < 8u; j++) { // unrolled
                operand.inputs[j] = exchange[own + j];
                operand.sums[j / 4u] += squares[thread / BAND * BAND + j];
            }
            for (var i = 0u; i < LINES; i++) { // unrolled
                sums.dots[i] += decode(lines[i], packed[i], chunk, operand);
            }
        }
        workgroupBarrier();
    }
    return sums;
}

// Sums over the lanes, finishes the norm and adds the biases. The first lane gets the result.
fn finish(thread: u32, lines: Lines, sums: Sums) -> vec4f {
    const FEWER = min(THREADS, 64u);
    exchange[thread] = sums.dots;
    if NORMED == 1u {
        squares[thread] = sums.squares;
    }
    workgroupBarrier();
    if THREADS > FEWER {
        if thread < FEWER {
            var some = sums;
            for (var at = FEWER; at < THREADS; at += FEWER) {
                some.dots += exchange[thread + at];
                if NORMED == 1u {
                    some.squares += squares[thread + at];
                }
            }
            exchange[thread] = some.dots;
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
        values += exchange[thread + at];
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
