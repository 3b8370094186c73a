//! The IQ1, IQ2 and IQ3 formats: each group of four or eight weights is an index into a grid of
//! points, and in most formats a sign for each weight.
//!
//! The grids are part of the formats. They are the ggml authors' (MIT licence), and
//! `tests/fixtures/formats/generate.py` writes them to `grids.bin` from the gguf package.

use super::{field, fill, half};

/// `N` points of 16 bits. Each weight has a field there, which is an index into `levels`.
#[repr(C, align(64))]
pub(crate) struct Grid<const N: usize> {
    /// The fields of the even weights fill the low byte, and those of the odd ones the high byte.
    pub points: [u16; N],
    pub levels: &'static [i8],
}

impl<const N: usize> Grid<N> {
    /// The points of `grids.bin` from number `first` on.
    const fn stored(first: usize, levels: &'static [i8]) -> Self {
        let (bytes, mut points, mut i) = (include_bytes!("grids.bin"), [0; N], 0);
        while i < N {
            points[i] = u16::from_le_bytes([bytes[2 * (first + i)], bytes[2 * (first + i) + 1]]);
            i += 1;
        }
        Self { points, levels }
    }

    /// The size of a weight's field.
    pub(crate) const fn bits(&self) -> usize {
        if self.levels.len() > 4 { 4 } else { 2 }
    }

    /// One weight of a point.
    pub(crate) fn level(&self, point: usize, weight: usize) -> i8 {
        let field = self.points[point] >> (weight % 2 * 8 + weight / 2 * self.bits());
        self.levels[usize::from(field) % (1 << self.bits())]
    }

    /// A weight without its scale. Bit `weight` of `signs` says whether it is negative.
    fn signed(&self, point: usize, signs: u8, weight: usize) -> f32 {
        let level = f32::from(self.level(point, weight % (16 / self.bits())));
        if signs >> weight & 1 == 1 {
            -level
        } else {
            level
        }
    }
}

const IQ2_LEVELS: &[i8] = &[8, 25, 43];
pub(crate) static IQ2_XXS: Grid<256> = Grid::stored(0, IQ2_LEVELS);
pub(crate) static IQ2_XS: Grid<512> = Grid::stored(256, IQ2_LEVELS);
pub(crate) static IQ2_S: Grid<1024> = Grid::stored(768, IQ2_LEVELS);
pub(crate) static IQ3_XXS: Grid<256> = Grid::stored(1792, &[4, 12, 20, 28, 36, 44, 52, 62]);
pub(crate) static IQ3_S: Grid<512> = Grid::stored(2048, &[1, 3, 5, 7, 9, 11, 13, 15]);
pub(crate) static IQ1: Grid<2048> = Grid::stored(2560, &[-1, 0, 1]);

/// `count` bits from bit `first` on. They lie in one aligned word.
fn bits(bytes: &[u8], first: usize, count: usize) -> usize {
    let word = u32::from_le_bytes(bytes.as_chunks().0[first / 32]);
    (word >> (first % 32)) as usize % (1 << count)
}

/// Eight signs from the first seven: an even number of them is negative.
fn with_parity(seven: usize) -> u8 {
    seven as u8 | (seven.count_ones() as u8) << 7
}

/// The block's f16 times the odd number that `steps` stands for.
fn odd_scale(block: &[u8], steps: usize) -> f32 {
    half(block, 0) * (2 * steps + 1) as f32
}

/// For every 32 weights: four indices, then a word of signs under a scale.
pub(crate) fn iq2_xxs(block: &[u8; 66], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(8).enumerate() {
        let run = &block[2 + group / 4 * 8..];
        let scale = odd_scale(block, bits(run, 60, 4)) / 8.0;
        let signs = with_parity(bits(run, 32 + group % 4 * 7, 7));
        fill(values, |i| {
            scale * IQ2_XXS.signed(run[group % 4].into(), signs, i)
        });
    }
}

/// Each group's nine bits of index and seven signs, then a scale for every 16 weights.
pub(crate) fn iq2_xs(block: &[u8; 74], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(8).enumerate() {
        let scale = odd_scale(block, bits(&block[66..], group / 2 * 4, 4)) / 8.0;
        let point = bits(&block[2..], group * 16, 9);
        let signs = with_parity(bits(&block[2..], group * 16 + 9, 7));
        fill(values, |i| scale * IQ2_XS.signed(point, signs, i));
    }
}

/// The indices' low bytes, the signs, the indices' two high bits, and a scale for every 16.
pub(crate) fn iq2_s(block: &[u8; 82], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(8).enumerate() {
        let scale = odd_scale(block, bits(&block[74..], group / 2 * 4, 4)) / 8.0;
        let point = bits(&block[66..], group * 2, 2) << 8 | usize::from(block[2 + group]);
        fill(values, |i| {
            scale * IQ2_S.signed(point, block[34 + group], i)
        });
    }
}

/// An index for every four weights, then for every 32 a word of signs under a scale.
pub(crate) fn iq3_xxs(block: &[u8; 98], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(8).enumerate() {
        let word = &block[66 + group / 4 * 4..];
        let scale = odd_scale(block, bits(word, 28, 4)) / 4.0;
        let signs = with_parity(bits(word, group % 4 * 7, 7));
        let point = |i: usize| block[2 + 2 * group + i / 4].into();
        fill(values, |i| scale * IQ3_XXS.signed(point(i), signs, i));
    }
}

/// The indices' low bytes, their high bits, the signs, and a scale for every 32.
pub(crate) fn iq3_s(block: &[u8; 110], values: &mut [f32; 256]) {
    let point = |index| bits(&block[66..], index, 1) << 8 | usize::from(block[2 + index]);
    for (group, values) in values.chunks_mut(8).enumerate() {
        let scale = odd_scale(block, bits(&block[106..], group / 4 * 4, 4));
        let signs = block[74 + group];
        fill(values, |i| {
            scale * IQ3_S.signed(point(2 * group + i / 4), signs, i)
        });
    }
}

/// The indices' low bytes, then for every 32 weights their high bits, a scale and a shift's sign.
pub(crate) fn iq1_s(block: &[u8; 50], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(8).enumerate() {
        let of_run = |first, count| bits(&block[34..], group / 4 * 16 + first, count);
        let point = of_run(group % 4 * 3, 3) << 8 | usize::from(block[2 + group]);
        let scale = odd_scale(block, of_run(12, 3));
        fill(values, |i| scale * shifted(point, of_run(15, 1) == 1, i));
    }
}

/// The indices' low bytes, a nibble of high bits and a shift's sign for each, and a scale for
/// every 16. The f16 is spread over the top nibbles of the scales' four pairs of bytes.
pub(crate) fn iq1_m(block: &[u8; 56], values: &mut [f32; 256]) {
    let whole = half(&[49, 53].map(|at| block[at] >> 4 | block[at + 2] & 0xf0), 0);
    for (group, values) in values.chunks_mut(8).enumerate() {
        let nibble = field::<4, 1>(&block[32..], group);
        let point = usize::from(nibble & 7) << 8 | usize::from(block[group]);
        let steps = bits(&block[48..], group / 8 * 16 + group / 2 % 4 * 3, 3);
        let scale = whole * (2 * steps + 1) as f32;
        fill(values, |i| scale * shifted(point, nibble > 7, i));
    }
}

fn shifted(point: usize, downwards: bool, weight: usize) -> f32 {
    f32::from(IQ1.level(point, weight)) + if downwards { -0.125 } else { 0.125 }
}
