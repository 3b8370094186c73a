//! Rounding to the formats that can be made at load.
//!
//! The 4-bit ones try a few ranges, fit each by least squares and keep the best. The groups of a
//! Q4_K block are searched side by side, one to a vector lane.

use std::array::from_fn;

use super::put_half;

/// Adding this to a small float leaves its nearest integer in the low bits, on any processor and
/// without a call.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn nearest(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    (if x < high { x } else { high }) + ROUNDER - ROUNDER
}

#[inline(always)]
fn code(x: f32, low: f32, high: f32) -> u8 {
    (nearest(x, low, high) + ROUNDER).to_bits() as u8
}

#[inline(always)]
fn ratio(a: f32, b: f32) -> f32 {
    if b == 0.0 { 0.0 } else { a / b }
}

/// The value that is furthest from zero.
fn peak(values: &[f32]) -> f32 {
    let magnitude = values
        .iter()
        .map(|x| x.abs().to_bits())
        .max()
        .map_or(0.0, f32::from_bits);
    if values.contains(&magnitude) {
        magnitude
    } else {
        -magnitude
    }
}

pub(crate) fn q8_0(values: &[f32; 32], block: &mut [u8; 34]) {
    let inverse = ratio(1.0, put_half(block, 0, peak(values).abs() / 127.0));
    block[2..]
        .iter_mut()
        .zip(values)
        .for_each(|(to, x)| *to = code(x * inverse, -127.0, 127.0));
}

pub(crate) fn q4_0(values: &[f32; 32], block: &mut [u8; 18]) {
    const PEAK_CODES: [f32; 8] = [-8.0, -7.0, -7.35, -7.7, -8.2, -8.45, -8.7, -9.0];
    let inverse = ratio(1.0, peak(values));
    let (mut products, mut squares) = ([0.0; 8], [0.0; 8]);
    for x in values {
        for trial in 0..8 {
            let q = nearest(x * inverse * PEAK_CODES[trial], -8.0, 7.0);
            products[trial] += x * q;
            squares[trial] += q * q;
        }
    }
    let scales: [f32; 8] = from_fn(|trial| ratio(products[trial], squares[trial]));
    let explained = |trial: usize| scales[trial] * products[trial];
    let best = (1..8).fold(0, |a, b| if explained(b) > explained(a) { b } else { a });
    let inverse = ratio(1.0, put_half(block, 0, scales[best]));
    let nibble = |i: usize| code(values[i] * inverse + 8.0, 0.0, 15.0);
    block[2..]
        .iter_mut()
        .enumerate()
        .for_each(|(i, to)| *to = nibble(i) | nibble(i + 16) << 4);
}

/// One number for each group of a Q4_K block.
type Lanes = [f32; 8];

/// For each group, the line `scale * code - minimum` with the least squared error so far.
struct Lines {
    scales: Lanes,
    minimums: Lanes,
    errors: Lanes,
}

impl Lines {
    const NONE: Self = Self {
        scales: [0.0; 8],
        minimums: [0.0; 8],
        errors: [f32::INFINITY; 8],
    };

    fn offer(&mut self, group: usize, scale: f32, minimum: f32, error: f32) {
        if error < self.errors[group] {
            (self.scales[group], self.minimums[group], self.errors[group]) =
                (scale, minimum, error);
        }
    }
}

/// What the codes that a line gives to a group sum to: `q`, `q * q` and `q * x`.
struct Moments([Lanes; 3]);

impl Moments {
    fn new(rows: &[Lanes; 32], scales: Lanes, minimums: Lanes) -> Self {
        let inverses = scales.map(|scale| ratio(1.0, scale));
        let [mut codes, mut squares, mut products] = [[0.0; 8]; 3];
        for row in rows {
            for group in 0..8 {
                let q = nearest((row[group] + minimums[group]) * inverses[group], 0.0, 15.0);
                codes[group] += q;
                squares[group] += q * q;
                products[group] += q * row[group];
            }
        }
        Self([codes, squares, products])
    }

    /// The least-squares line through these codes, for values that add up to `sum`.
    fn fit(&self, group: usize, sum: f32) -> (f32, f32) {
        let [q, qq, qx] = self.0.map(|lanes| lanes[group]);
        let scale = ratio(32.0 * qx - q * sum, 32.0 * qq - q * q);
        let minimum = (scale * q - sum) / 32.0;
        if minimum < 0.0 {
            (ratio(qx, qq), 0.0)
        } else {
            (scale, minimum)
        }
    }

    /// A line's squared error, less the values' own squares, which no line changes.
    fn error(&self, group: usize, sum: f32, scale: f32, minimum: f32) -> f32 {
        let [q, qq, qx] = self.0.map(|lanes| lanes[group]);
        scale * (scale * qq - 2.0 * (qx + minimum * q)) + minimum * (32.0 * minimum + 2.0 * sum)
    }
}

pub(crate) fn q4_k(values: &[f32; 256], block: &mut [u8; 144]) {
    let rows: [Lanes; 32] = from_fn(|i| from_fn(|group| values[group * 32 + i]));
    let fold = |with: fn(f32, f32) -> f32| {
        rows.iter().fold([0.0; 8], |all: Lanes, row| {
            from_fn(|group| with(all[group], row[group]))
        })
    };
    let (lows, highs, sums) = (fold(f32::min), fold(f32::max), fold(|a, b| a + b));

    // Each trial clips this many steps off the low and the high end of the range.
    const CLIPS: [(f32, f32); 6] = [
        (0.0, 0.0),
        (0.4, 0.0),
        (0.0, 0.4),
        (0.4, 0.4),
        (-0.3, 0.1),
        (0.1, -0.3),
    ];
    let mut ideal = Lines::NONE;
    for (below, above) in CLIPS {
        let scales: Lanes = from_fn(|group| (highs[group] - lows[group]) / (15.0 + below + above));
        let minimums = from_fn(|group| -lows[group] - below * scales[group]);
        let moments = Moments::new(&rows, scales, minimums);
        for (group, sum) in sums.into_iter().enumerate() {
            let (scale, minimum) = moments.fit(group, sum);
            ideal.offer(
                group,
                scale,
                minimum,
                moments.error(group, sum, scale, minimum),
            );
        }
    }

    // Scales and minimums are stored in six bits: try both neighbours of each.
    let scale_unit = put_half(block, 0, peak(&ideal.scales).abs() / 63.0);
    let minimum_unit = put_half(block, 2, peak(&ideal.minimums).abs() / 63.0);
    let snap = |lanes: Lanes, unit: f32, lean: f32| {
        lanes.map(|x| unit * nearest(ratio(x, unit) + lean, 0.0, 63.0))
    };
    let mut stored = Lines::NONE;
    for (scale_lean, minimum_lean) in [(-0.49, -0.49), (-0.49, 0.49), (0.49, -0.49), (0.49, 0.49)] {
        let scales = snap(ideal.scales, scale_unit, scale_lean);
        let minimums = snap(ideal.minimums, minimum_unit, minimum_lean);
        let moments = Moments::new(&rows, scales, minimums);
        for (group, sum) in sums.into_iter().enumerate() {
            let (scale, minimum) = (scales[group], minimums[group]);
            stored.offer(
                group,
                scale,
                minimum,
                moments.error(group, sum, scale, minimum),
            );
        }
    }

    let scales = stored.scales.map(|x| code(ratio(x, scale_unit), 0.0, 63.0));
    let minimums = stored
        .minimums
        .map(|x| code(ratio(x, minimum_unit), 0.0, 63.0));
    for i in 0..4 {
        block[4 + i] = scales[i] | scales[i + 4] >> 4 << 6;
        block[8 + i] = minimums[i] | minimums[i + 4] >> 4 << 6;
        block[12 + i] = scales[i + 4] & 15 | minimums[i + 4] << 4;
    }
    let inverses = stored.scales.map(|scale| ratio(1.0, scale));
    let nibble = |group: usize, i: usize| {
        code(
            (values[group * 32 + i] + stored.minimums[group]) * inverses[group],
            0.0,
            15.0,
        )
    };
    for (pair, bytes) in block[16..].as_chunks_mut::<32>().0.iter_mut().enumerate() {
        *bytes = from_fn(|i| nibble(2 * pair, i) | nibble(2 * pair + 1, i) << 4);
    }
}
