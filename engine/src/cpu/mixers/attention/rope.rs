//! Rotary position embedding.

use crate::model::{Batch, Rope, Rotary};

/// The rotations of one step's rows, which its blocks usually share.
#[derive(Default)]
pub(super) struct Rotations {
    rope: Option<Rope>,
    /// For each row the cosines, then the sines.
    table: Vec<f32>,
}

impl Rotations {
    pub(super) fn prepare(&mut self, rope: &Rope, batch: &Batch) {
        if self.rope.as_ref() == Some(rope) {
            return;
        }
        self.rope = Some(rope.clone());
        self.table.clear();
        for position in batch
            .spans
            .iter()
            .flat_map(|s| s.start..s.start + s.tokens.len())
        {
            let angles = rope
                .frequencies
                .iter()
                .map(|frequency| position as f32 * frequency);
            self.table
                .extend(angles.clone().map(|angle| angle.cos() * rope.magnitude));
            self.table
                .extend(angles.map(|angle| angle.sin() * rope.magnitude));
        }
    }

    /// Rotates the start of each head of one row.
    pub(super) fn rotate(&self, row: usize, heads: &mut [f32], head_size: usize) {
        let pairs = self.rope.as_ref().map_or(0, |rope| rope.frequencies.len());
        let (cosines, sines) = self.table[row * 2 * pairs..][..2 * pairs].split_at(pairs);
        for head in heads.chunks_mut(head_size) {
            let (low, high) = head.split_at_mut(pairs);
            for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines))
            {
                (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
            }
        }
    }
}

/// A [`Rotary`] at one position.
pub(super) struct Turn<'a> {
    rotary: &'a Rotary,
    /// Each pair's sine and cosine.
    angles: Vec<(f32, f32)>,
}

impl<'a> Turn<'a> {
    pub(super) fn new(rotary: &'a Rotary, position: usize) -> Self {
        let frequencies = rotary.rope.frequencies.iter();
        let angles = frequencies.map(|it| (position as f32 * it).sin_cos());
        Self {
            rotary,
            angles: angles.collect(),
        }
    }

    pub(super) fn apply(&self, head: &mut [f32]) {
        self.turn(head, 1.0);
    }

    /// Turns the other way.
    pub(super) fn undo(&self, head: &mut [f32]) {
        self.turn(head, -1.0);
    }

    fn turn(&self, head: &mut [f32], direction: f32) {
        let (values, magnitude) = (&mut head[self.rotary.start..], self.rotary.rope.magnitude);
        for (pair, (sin, cos)) in self.angles.iter().enumerate() {
            let (sin, cos) = (direction * sin * magnitude, cos * magnitude);
            let (low, high) = match self.rotary.interleaved {
                true => (2 * pair, 2 * pair + 1),
                false => (pair, pair + self.angles.len()),
            };
            let (x, y) = (values[low], values[high]);
            (values[low], values[high]) = (x * cos - y * sin, y * cos + x * sin);
        }
    }
}
