//! Attention over a list of keys for each row.

use super::{
    super::{
        PART_PAGES, Pass, Task, Tile,
        flash::{Softmax, update, weigh_values},
    },
    rows::Gathered,
};
use crate::{
    cpu::{
        matmul::{F16, SLAB_ROWS, Strip, multiply_floats},
        simd::{HalfLine, LINE, Line, vectorized},
        tasks::{Core, even_parts},
    },
    limits::SHORT_SPAN_ROWS,
    model::AttentionShape,
};

/// Says which keys a row sees. A key is followed by its value, unless it serves as one.
pub(super) trait KeyLists: Sync {
    /// How many the row at `position` sees: at least one.
    fn count(&self, position: usize) -> usize;

    /// Up to this position, each row's list is the start of the next row's.
    fn nested_until(&self) -> usize;

    fn key(&self, reader: Reader, index: usize) -> &[HalfLine];
}

/// Whose list a key is wanted from.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    pub span: usize,
    pub row: usize,
    pub position: usize,
    pub kv_head: usize,
}

impl Pass<'_> {
    /// Attends with the queries of [`Buffers::projected`](super::super::Buffers).
    pub(super) fn run_listed(
        &mut self,
        lists: &impl KeyLists,
        sinks: Option<&[f32]>,
        out: &mut [f32],
    ) {
        self.plan_listed(lists);
        let shape = self.shape;
        self.for_each_task(|task, core| attend(core, shape, lists, task));
        self.merge(sinks, out);
    }

    /// Rows with nested lists share a tile. A tile's pages are runs of 32 keys of its last list.
    /// A row of a short span is cut as if it were alone, so that its bits do not depend on the span.
    fn plan_listed(&mut self, lists: &impl KeyLists) {
        let shape = self.shape;
        let most_tokens = (SLAB_ROWS / shape.group.min(shape.heads)).max(1);
        let mut runs = Vec::new();
        for (index, span) in self.batch.spans.iter().enumerate() {
            let is_short = span.tokens.len() <= SHORT_SPAN_ROWS;
            let nested = if is_short { 0 } else { lists.nested_until() };
            let split = nested.clamp(span.start, span.end());
            let together = even_parts(span.start..split, most_tokens);
            let alone = even_parts(split..span.end(), 1);
            runs.extend(together.chain(alone).map(|positions| (index, positions)));
        }
        let (tasks, count) = (4 * self.team.threads() - 3, runs.len());
        self.buffers.tiles.clear();
        let (mut row, mut earlier) = (0, 0);
        for (span, positions) in runs {
            let is_short = self.batch.spans[span].tokens.len() <= SHORT_SPAN_ROWS;
            let parts = tasks.div_ceil(if is_short { 1 } else { count } * shape.kv_heads);
            let all = lists.count(positions.end - 1).div_ceil(LINE);
            for pages in even_parts(0..all, all.div_ceil(parts).max(PART_PAGES)) {
                self.buffers.tiles.push(Tile {
                    span,
                    rows: row..row + positions.len(),
                    first_position: positions.start,
                    pages,
                    earlier,
                });
                earlier += positions.len();
            }
            row += positions.len();
        }
    }
}

fn attend(core: &Core, shape: AttentionShape, lists: &impl KeyLists, task: Task) {
    let Task { tile, scores, .. } = task;
    let (isa, (out, softmax)) = (core.isa, task.out);
    let reader = Reader {
        span: tile.span,
        row: tile.rows.end - 1,
        position: tile.first_position + tile.rows.len() - 1,
        kv_head: task.kv_head,
    };
    let listed = tile.pages.start * LINE..lists.count(reader.position).min(tile.pages.end * LINE);
    let keys = Vec::from_iter(listed.map(|index| lists.key(reader, index)));
    let key_lines = shape.head_size.div_ceil(LINE);
    let first_value = if shape.latent.is_some() { 0 } else { key_lines };
    let mut gathered = Gathered::new(first_value + key_lines, key_lines);
    let group = scores.len() / tile.rows.len();

    out.fill(Line::ZERO);
    softmax.fill(Softmax::default());
    for (page, first) in tile.pages.clone().zip((0..).step_by(LINE)) {
        let (own, next) = keys[first..].split_at(LINE.min(keys.len() - first));
        gathered.fill(isa, own, next);
        scores.fill(Line::ZERO);
        let strip = Strip::followed_by(bytemuck::cast_slice(&gathered.by_lane), &[]);
        multiply_floats::<F16>(isa, strip, task.queries, scores);
        for (position, lines) in (tile.first_position..).zip(scores.chunks_mut(group)) {
            let seen = lists.count(position).saturating_sub(page * LINE).min(LINE);
            (lines.iter_mut()).for_each(|line| line[seen..].fill(f32::NEG_INFINITY));
        }
        vectorized!(isa, |simd| update(simd, scores, out, softmax));
        let values = bytemuck::cast_slice(&gathered.by_entry[first_value..]);
        weigh_values(isa, values, values, scores, out);
        core.progress.tick();
    }
}
