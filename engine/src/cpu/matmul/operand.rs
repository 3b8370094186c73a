//! Rows of input, gathered into slabs in the form that a kernel takes.

use std::{
    array::from_fn,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::cpu::{
    simd::{Isa, LINE, Line, Simd, vectorized},
    tasks::{reuse, take},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) enum Form {
    Floats,
    /// Rounded to 8 bits, for quantised weights.
    Bytes,
    /// The same for codes that fill a byte: with [`Simd::NARROW_PAIRS`], each two neighbours' sum
    /// fits in 8 bits too.
    BytePairs,
}

/// One of something for each [`Form`].
pub(in crate::cpu) type ByForm<T> = [T; 3];

/// A line rounded to multiples of `scale`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(16))]
pub(in crate::cpu) struct ByteLine {
    pub(super) codes: [i8; LINE],
    pub(super) scale: f32,
    /// Of the rounded values; what a format's offset multiplies.
    pub(super) sum: f32,
    pub(super) half_sums: [f32; 2],
}

impl ByteLine {
    #[inline(always)]
    fn round<S: Simd>(simd: S, line: &Line, form: Form) -> Self {
        // Adding this rounds to an integer, and leaves it in the low bits.
        const ROUND: f32 = (3 << 22) as f32;
        let mut largest = largest_sizes(simd, &line[..]);
        if S::NARROW_PAIRS && form == Form::BytePairs {
            let sums: [f32; LINE / 2] = from_fn(|pair| line[2 * pair] + line[2 * pair + 1]);
            largest = simd.max(largest, largest_sizes(simd, &sums));
        }
        let largest = simd.max_lane(largest).max(128.0 * f32::MIN_POSITIVE);
        let (scale, round) = (largest * (1.0 / 127.0), simd.splat(ROUND));
        let (mut codes, mut sums) = ([0; LINE], [simd.splat(-0.0); 2]);
        for v in 0..S::VECTORS {
            let code = simd.mul_add(line.get(simd, v), simd.splat(127.0 / largest), round);
            simd.store_bytes(simd.as_words(code), &mut codes[v * S::LANES..]);
            let half = 2 * v / S::VECTORS;
            sums[half] = simd.add(sums[half], simd.sub(code, round));
        }
        let half_sums = [
            scale * simd.sum_lanes(sums[0]),
            scale * simd.sum_lanes(sums[1]),
        ];
        Self {
            codes,
            scale,
            sum: half_sums[0] + half_sums[1],
            half_sums,
        }
    }
}

/// The largest magnitude in each lane.
#[inline(always)]
fn largest_sizes<S: Simd>(simd: S, values: &[f32]) -> S::Floats {
    let mut largest = simd.splat(0.0);
    for values in values.chunks_exact(S::LANES) {
        let bits = simd.as_words(simd.load(values));
        let size = simd.and(bits, simd.splat_word(u32::MAX >> 1));
        largest = simd.max(largest, simd.as_floats(size));
    }
    largest
}

#[derive(Clone, Copy)]
pub(in crate::cpu) enum Slab<'a> {
    Floats(&'a [Line]),
    Bytes(&'a [ByteLine]),
}

pub(in crate::cpu) enum SlabMut<'a> {
    Floats(&'a mut [Line]),
    Bytes(&'a mut [ByteLine], Form),
}

impl SlabMut<'_> {
    #[inline(always)]
    pub(in crate::cpu) fn set<S: Simd>(&mut self, simd: S, index: usize, line: &Line) {
        match self {
            Self::Floats(lines) => lines[index] = *line,
            Self::Bytes(lines, form) => lines[index] = ByteLine::round(simd, line, *form),
        }
    }
}

/// Room for slabs of any form.
#[derive(Default)]
pub(in crate::cpu) struct Slabs {
    floats: Vec<Line>,
    bytes: Vec<ByteLine>,
    byte_pairs: Vec<ByteLine>,
}

impl Slabs {
    /// Makes room for so many lines of each form, and returns what hands them out in order.
    pub(in crate::cpu) fn writer<'a>(
        &'a mut self,
        lines: ByForm<usize>,
    ) -> impl FnMut(Form, usize) -> SlabMut<'a> {
        let mut floats = reuse(&mut self.floats, lines[Form::Floats as usize]);
        let mut bytes = reuse(&mut self.bytes, lines[Form::Bytes as usize]);
        let mut pairs = reuse(&mut self.byte_pairs, lines[Form::BytePairs as usize]);
        move |form, lines| match form {
            Form::Floats => SlabMut::Floats(take(&mut floats, lines)),
            Form::Bytes => SlabMut::Bytes(take(&mut bytes, lines), form),
            Form::BytePairs => SlabMut::Bytes(take(&mut pairs, lines), form),
        }
    }

    pub(in crate::cpu) fn get(&self, form: Form, lines: std::ops::Range<usize>) -> Slab<'_> {
        match form {
            Form::Floats => Slab::Floats(&self.floats[lines]),
            Form::Bytes => Slab::Bytes(&self.bytes[lines]),
            Form::BytePairs => Slab::Bytes(&self.byte_pairs[lines]),
        }
    }
}

/// Rows of input, one after another.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Input<'a> {
    values: &'a [f32],
    width: usize,
    /// Tells this input from all earlier ones.
    id: u64,
}

impl<'a> Input<'a> {
    pub(in crate::cpu) fn new(values: &'a [f32], width: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            values,
            width,
            id: NEXT_ID.fetch_add(1, Relaxed),
        }
    }

    pub(super) fn rows(self) -> usize {
        self.values.len() / self.width
    }
}

/// The slab that one thread is working on. Its next task often needs the same.
#[derive(Default)]
pub(in crate::cpu) struct SlabInput {
    slabs: Slabs,
    input: u64,
    rows: Vec<usize>,
    lines: usize,
    has_form: ByForm<bool>,
}

impl SlabInput {
    /// Makes `rows` of `input` available in `form`.
    pub(in crate::cpu) fn gather(
        &mut self,
        isa: Isa,
        input: Input<'_>,
        rows: impl Iterator<Item = usize> + Clone,
        form: Form,
    ) {
        if self.input != input.id || !rows.clone().eq(self.rows.iter().copied()) {
            self.rows.clear();
            self.rows.extend(rows);
            self.lines = self.rows.len() * input.width.div_ceil(LINE);
            (self.input, self.has_form) = (input.id, ByForm::default());
        }
        if !std::mem::replace(&mut self.has_form[form as usize], true) {
            let mut room = ByForm::default();
            room[form as usize] = self.lines;
            fill(
                isa,
                self.slabs.writer(room)(form, self.lines),
                input,
                &self.rows,
            );
        }
    }

    pub(in crate::cpu) fn slab(&self, form: Form) -> Slab<'_> {
        debug_assert!(self.has_form[form as usize]);
        self.slabs.get(form, 0..self.lines)
    }
}

/// Rows that are gathered side by side. One alone scatters its stores, and many are more streams
/// than a core fetches ahead.
const BAND_ROWS: usize = 8;

fn fill(isa: Isa, mut slab: SlabMut<'_>, input: Input<'_>, rows: &[usize]) {
    vectorized!(isa, |simd| {
        for (top, band) in (0..).step_by(BAND_ROWS).zip(rows.chunks(BAND_ROWS)) {
            for (block, first) in (0..input.width).step_by(LINE).enumerate() {
                let length = LINE.min(input.width - first);
                for (place, row) in (top..).zip(band) {
                    let values = &input.values[row * input.width + first..][..length];
                    slab.set(simd, block * rows.len() + place, &Line::padded(values));
                }
            }
        }
    });
}
