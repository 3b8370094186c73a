// A head of SIZE values in the workgroup's memory, with its norm and its rope.
//
// NORM is 0 for none, 1 for one without a gain, and 2 for the gain at GAIN in `constants`. Rope has
// PAIRS pairs from ROPE_START on, and its frequencies at FREQUENCIES, in 2^-32 turns.

const PITCH = (SIZE + 31u) / 32u * 32u;

var<workgroup> head: array<f32, PITCH>;

// Each thread must have written every THREADSth value, from its own on.
fn normalize_head(thread: u32) {
    if NORM > 0u {
        var squares = 0.0;
        for (var i = thread; i < SIZE; i += THREADS) {
            squares += head[i] * head[i];
        }
        let all = reduce(thread, vec4f(squares), false).x;
        let factor = norm_factor(all, SIZE, bitcast<f32>(EPSILON_BITS));
        for (var i = thread; i < SIZE; i += THREADS) {
            head[i] *= factor * select(1.0, constants[GAIN + i * (NORM / 2u)], NORM == 2u);
        }
    }
    workgroupBarrier();
}

// Value `index` after rope, or after its reverse if BACKWARDS. It is 0 in the padding.
fn turned(position: u32, index: u32) -> f32 {
    if index >= SIZE {
        return 0.0;
    }
    // Before the rotated values this wraps, and is large.
    let place = index - ROPE_START;
    if place >= 2u * PAIRS {
        return head[index];
    }
    let is_second = select(place >= PAIRS, place % 2u == 1u, INTERLEAVED == 1u);
    let pair = select(place % max(PAIRS, 1u), place / 2u, INTERLEAVED == 1u);
    let distance = select(PAIRS, 1u, INTERLEAVED == 1u);
    let partner = head[select(index + distance, index - distance, is_second)];
    let turns = position * bitcast<u32>(constants[FREQUENCIES + pair]);
    let angle = f32(bitcast<i32>(turns)) * 1.4629180793e-9;
    let sine = select(-sin(angle), sin(angle), is_second != (BACKWARDS == 1u));
    return (head[index] * cos(angle) + partner * sine) * bitcast<f32>(MAGNITUDE_BITS);
}
