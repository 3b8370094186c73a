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

    /// Rotates each head of one row.
    pub(super) fn rotate(&self, row: usize, heads: &mut [f32], head_size: usize) {
        let (cosines, sines) = self.table[row * head_size..][..head_size].split_at(head_size / 2);
        for head in heads.chunks_mut(head_size) {
            let (low, high) = head.split_at_mut(head_size / 2);
            for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines))
            {
                (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
            }
        }
    }
}
