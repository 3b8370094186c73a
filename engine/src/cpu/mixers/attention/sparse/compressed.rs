//! Compressed attention, between its projections. [`CompressedAttention`] has the equations.

use super::{
    super::{Pass, cache::narrow, query::PackedQueryUp, rope::Turn},
    compressor::{self, CpuCompressor},
    listed::{KeyLists, Reader},
    rows::RowCache,
};
use crate::{
    cpu::{
        matmul::{Input, Packed, Product, pack_each},
        mixers::{
            pass::{CpuMixer, MixerPass},
            recent::{Recent, Timeline},
        },
        norm::{normalize, normalize_plainly},
        simd::{HalfLine, LINE},
        tasks::reuse,
    },
    error::Result,
    model::{Batch, CompressedAttention, MixerKind},
};

pub(in crate::cpu::mixers) struct CpuCompressedAttention {
    block: CompressedAttention,
    query_up: PackedQueryUp,
    /// One matrix for each group.
    group_output: Vec<Packed>,
    window: Recent<HalfLine>,
    compressor: Option<CpuCompressor>,
}

#[derive(Default)]
struct Buffers {
    compressor: compressor::Buffers,
    product: Product,
    /// The input of the next product.
    input: Vec<f32>,
    keys: Vec<HalfLine>,
}

/// The keys in a row's window, then its entries.
struct WindowAndEntries<'a> {
    block: &'a CompressedAttention,
    batch: &'a Batch,
    window: Timeline<'a, HalfLine>,
    entries: Option<&'a RowCache>,
    selected: &'a [u32],
}

impl CpuCompressedAttention {
    pub(in crate::cpu::mixers) fn load(block: &CompressedAttention) -> Result<Self> {
        let mut loaded = Self {
            block: block.clone(),
            query_up: PackedQueryUp::load(&block.query_up)?,
            group_output: pack_each(&block.group_output, block.groups)?,
            window: Recent::new(block.window - 1, block.head_size() / LINE),
            compressor: block.compressor.as_ref().map(CpuCompressor::new),
        };
        loaded.block.forget_weights();
        Ok(loaded)
    }

    /// Gives `pass` each row's queries and its key, and fills [`Buffers::keys`].
    fn position(
        &self,
        pass: &mut Pass,
        projected: &Product,
        turns: &[Turn],
        buffers: &mut Buffers,
    ) {
        let (block, [query_width, size, width]) = (&self.block, pass.widths());
        let (norm, key_matrix) = (&block.key_norm, block.projections().len() - 2);
        let input = reuse(&mut buffers.input, turns.len() * self.query_up.rank());
        (self.query_up).apply(
            pass.team,
            projected,
            key_matrix + 1,
            input,
            &mut buffers.product,
        );
        let all = reuse(&mut pass.buffers.projected, turns.len() * width);
        pass.team.for_each_row(all, width, |row, heads, worker| {
            let (queries, key) = heads.split_at_mut(query_width);
            buffers.product.copy_row(0, row, queries);
            for query in queries.chunks_mut(size) {
                normalize_plainly(worker.core.isa, query, norm.epsilon);
            }
            let scale = block.scale();
            queries.iter_mut().for_each(|it| *it *= scale);
            projected.copy_row(key_matrix, row, key);
            normalize(worker.core.isa, key, &norm.gain, norm.epsilon);
            heads
                .chunks_mut(size)
                .for_each(|head| turns[row].apply(head));
        });
        let keys = all.chunks(width).map(|row| &row[query_width..]);
        buffers.keys.clear();
        buffers
            .keys
            .extend(keys.flat_map(|key| key.chunks(LINE)).map(narrow));
    }
}

impl CpuMixer for CpuCompressedAttention {
    fn mix(&mut self, step: MixerPass<'_>, out: &mut [f32]) {
        let (block, batch) = (&self.block, step.batch);
        let (buffers, of_pass): &mut (Buffers, super::super::Buffers) = step.device_scratch.get();
        if let Some((compressor, own)) = self.compressor.as_mut().zip(block.compressor.as_ref()) {
            compressor.advance(
                own,
                step.team,
                batch,
                step.projected,
                &mut buffers.compressor,
            );
        }
        let mut pass = Pass {
            shape: block.shape(),
            batch,
            team: step.team,
            buffers: of_pass,
            selected: step.selected,
        };
        let turns = Vec::from_iter(batch.positions().map(|at| Turn::new(&block.rotary, at)));
        self.position(&mut pass, step.projected, &turns, buffers);

        let (size, width) = (block.head_size(), block.heads() * block.head_size());
        let attended = reuse(&mut buffers.input, turns.len() * width);
        self.window.advance(batch, &buffers.keys, |window| {
            let lists = WindowAndEntries {
                block,
                batch,
                window,
                entries: self.compressor.as_ref().map(|it| &it.entries),
                selected: pass.selected,
            };
            pass.run_listed(&lists, Some(&block.sinks), attended);
        });
        pass.team.for_each_row(attended, width, |row, heads, _| {
            heads
                .chunks_mut(size)
                .for_each(|head| turns[row].undo(head));
        });

        let (product, size) = (&mut buffers.product, block.group_size());
        let groups = Input::new(attended, width / block.groups);
        product.compute_each(pass.team, &self.group_output, groups);
        pass.team
            .for_each_row(out, block.groups * size, |row, out, _| {
                product.copy_each(row, out, size);
            });
    }
}

impl KeyLists for WindowAndEntries<'_> {
    fn count(&self, position: usize) -> usize {
        self.block.window.min(position + 1) + self.block.entries(position)
    }

    fn nested_until(&self) -> usize {
        0
    }

    fn key(&self, reader: Reader, index: usize) -> &[HalfLine] {
        let Reader { span, position, .. } = reader;
        let place = index.checked_sub(self.block.window.min(position + 1));
        let Some((place, entries)) = place.zip(self.entries) else {
            return self.window.at(span, position - index);
        };
        let entry = match self.block.selection.filter(|it| it.is_sparse(position)) {
            Some(selection) => self.selected[reader.row * selection.budget + place] as usize,
            None => place,
        };
        entries.get(&self.batch.spans[span].pages, entry)
    }
}
