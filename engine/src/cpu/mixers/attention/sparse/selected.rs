//! Plain and latent attention over the tokens that an indexer selected.

use super::{
    super::Pass,
    listed::{KeyLists, Reader},
    rows::RowCache,
};
use crate::{
    cpu::simd::{HalfLine, LINE},
    model::{AttentionShape, Batch, Selection},
};

pub(in crate::cpu::mixers::attention) struct SparseCache {
    /// For each KV head, each token's key and then any value.
    heads: Vec<RowCache>,
    selection: Selection,
}

struct SelectedTokens<'a> {
    cache: &'a SparseCache,
    batch: &'a Batch,
    selected: &'a [u32],
}

impl SparseCache {
    pub(in crate::cpu::mixers::attention) fn new(
        shape: AttentionShape,
        selection: Selection,
    ) -> Self {
        let lines = shape.head_size.div_ceil(LINE) * if shape.latent.is_some() { 1 } else { 2 };
        Self {
            heads: Vec::from_iter((0..shape.kv_heads).map(|_| RowCache::new(lines, 1))),
            selection,
        }
    }

    /// Stores the keys and values that `pass` has, and attends with its queries.
    pub(in crate::cpu::mixers::attention) fn run(
        &mut self,
        pass: &mut Pass,
        sinks: Option<&[f32]>,
        out: &mut [f32],
    ) {
        let ([query_width, key_width, width], size) = (pass.widths(), pass.shape.head_size);
        let (batch, projected) = (pass.batch, &pass.buffers.projected);
        let heads = self.heads.iter_mut().enumerate();
        pass.team.for_each(heads, |(head, cache), _| {
            let mut rows = projected.chunks(width);
            for span in &batch.spans {
                for (position, row) in (span.start..span.end()).zip(&mut rows) {
                    let row = &row[query_width + head * size..];
                    let value = row[key_width..].get(..size).unwrap_or_default();
                    cache.store(&span.pages, position, &[&row[..size], value]);
                }
            }
        });
        let lists = SelectedTokens {
            cache: self,
            batch,
            selected: pass.selected,
        };
        pass.run_listed(&lists, sinks, out);
    }
}

impl KeyLists for SelectedTokens<'_> {
    fn count(&self, position: usize) -> usize {
        self.cache.selection.tokens(position)
    }

    fn nested_until(&self) -> usize {
        self.cache.selection.first_sparse()
    }

    fn key(&self, reader: Reader, index: usize) -> &[HalfLine] {
        let selection @ Selection { ratio, budget } = self.cache.selection;
        let entry = match index / ratio {
            place if !selection.is_sparse(reader.position) => place,
            place if place < budget => self.selected[reader.row * budget + place] as usize,
            _ => selection.entries(reader.position),
        };
        let table = &self.batch.spans[reader.span].pages;
        self.cache.heads[reader.kv_head].get(table, entry * ratio + index % ratio)
    }
}
