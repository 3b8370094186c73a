// The product for few rows, in which sums stay in registers while the weights stream past once.
//
// Eight neighbouring threads take the rows of a band, so that they read weights side by side and
// the same input. Each such eight is a lane; the lanes share out the chunks. A thread works on up
// to four LINES at once.

@group(0) @binding(3) var<storage, read> input: array<vec4f>;
@group(0) @binding(4) var<storage, read> gain: array<vec4f>;

const LANES = THREADS / BAND;

alias Lines = array<Line, LINES>;

struct Sums {
    dots: vec4f,
    // Of the input, when it is NORMED on the way.
    squares: f32,
}

var<workgroup> lane_dots: array<vec4f, THREADS>;
var<workgroup> lane_squares: array<f32, THREADS>;

// The products of `lines` with a row of the input, over chunks `first`, `first + step` and so on.
fn multiply(lines: Lines, row: u32, first: u32, step: u32) -> Sums {
    let start = (product.input_start + row * product.input_stride) / 4u;
    var sums = Sums();
    for (var chunk = first; chunk < lines[0].matrix.chunks; chunk += step) {
        var packed: array<Packed, LINES>;
        for (var i = 0u; i < LINES; i++) { // unrolled
            packed[i] = fetch(lines[i], chunk);
        }
        var x: Chunk;
        for (var j = 0u; j < 8u; j++) { // unrolled
            x[j] = input[start + chunk * 8u + j];
            if NORMED == 1u {
                sums.squares += dot(x[j], x[j]);
                x[j] *= gain[chunk * 8u + j];
            }
        }
        for (var i = 0u; i < LINES; i++) { // unrolled
            let w = decode(lines[i], packed[i], chunk);
            var products = vec4f();
            for (var j = 0u; j < 8u; j++) { // unrolled
                products = fma(w[j], x[j], products);
            }
            sums.dots[i] += sum4(products);
        }
    }
    return sums;
}

fn gather(first: u32, step: u32, end: u32) -> Sums {
    var total = Sums();
    for (var at = 0u; at < end; at += step) {
        total.dots += lane_dots[first + at];
        if NORMED == 1u {
            total.squares += lane_squares[first + at];
        }
    }
    return total;
}

fn share(thread: u32, sums: Sums) {
    lane_dots[thread] = sums.dots;
    if NORMED == 1u {
        lane_squares[thread] = sums.squares;
    }
}

// Sums over the lanes and finishes the norm. The first lane gets the result.
fn sum_lanes(thread: u32, sums: Sums) -> vec4f {
    const FEWER = min(THREADS, 64u);
    share(thread, sums);
    workgroupBarrier();
    if THREADS > FEWER {
        if thread < FEWER {
            share(thread, gather(thread, FEWER, THREADS));
        }
        workgroupBarrier();
    }
    if thread >= BAND {
        return vec4f();
    }
    let total = gather(thread, BAND, FEWER);
    if NORMED == 1u {
        return total.dots * norm_factor(total.squares, product.norm_width, product.epsilon);
    }
    return total.dots;
}
