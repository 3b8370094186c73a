//! Rotary position embedding.

use crate::model::{Batch, Rope};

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
