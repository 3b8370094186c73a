//! Causal grouped-query attention over a paged cache, between its projections.

mod cache;
mod flash;
mod latent;
mod q8;
mod query;
mod rope;
mod sparse;

use std::ops::Range;

use cache::HeadCache;
use flash::{Queries, Softmax};
pub(super) use latent::CpuLatentAttention;
use rope::Rotations;
use sparse::SparseCache;
pub(super) use sparse::{CpuCompressedAttention, CpuIndexer};

use super::pass::{CpuMixer, MixerPass};
use crate::{
    cpu::{
        activation::gate,
        matmul::{Product, SLAB_ROWS},
        norm::{normalize, normalize_plainly},
        simd::{LINE, Line},
        tasks::{Core, Team, even_parts, reuse, take},
    },
    limits::SHORT_SPAN_ROWS,
    model::{Attention, AttentionShape, Batch, MixerKind, Selection, Span},
};

/// A query's pages are not cut into parts much shorter than this.
const PART_PAGES: usize = 8;

pub(super) struct CpuAttention {
    block: Attention,
    cache: Cache,
}

enum Cache {
    /// One for each KV head.
    Dense(Vec<HeadCache>),
    Sparse(SparseCache),
}

impl Cache {
    fn new(shape: AttentionShape, selection: Option<Selection>) -> Self {
        match selection {
            Some(selection) => Self::Sparse(SparseCache::new(shape, selection)),
            None => Self::Dense((0..shape.kv_heads).map(|_| HeadCache::new(shape)).collect()),
        }
    }
}

impl CpuAttention {
    pub(super) fn new(block: &Attention) -> Self {
        let mut block = block.clone();
        block.forget_weights();
        let cache = Cache::new(block.shape(), block.selection);
        Self { block, cache }
    }
}

impl CpuMixer for CpuAttention {
    fn mix(&mut self, step: MixerPass<'_>, out: &mut [f32]) {
        let mut pass = Pass {
            shape: self.block.shape(),
            batch: step.batch,
            team: step.team,
            buffers: step.device_scratch.get(),
            selected: step.selected,
        };
        pass.position(&self.block, step.projected, step.step_scratch.get());
        pass.run(&mut self.cache, self.block.sinks.as_deref(), out);
        if self.block.gate.is_some() {
            let width = self.block.heads * self.block.head_size;
            pass.team.for_each_row(out, width, |row, out, worker| {
                gate(worker.core.isa, step.projected.row(3, row), out);
            });
        }
    }
}

/// Consecutive tokens of one span against some of its pages. It is one task for each KV head.
struct Tile {
    span: usize,
    /// The tokens, as rows of the step.
    rows: Range<usize>,
    first_position: usize,
    pages: Range<usize>,
    /// The tokens in all earlier tiles, which places this one's results.
    earlier: usize,
}

/// The pages that the queries at `positions` attend to.
fn pages_seen(positions: Range<usize>, window: usize) -> Range<usize> {
    (positions.start + 1).saturating_sub(window) / LINE..positions.end.div_ceil(LINE)
}

/// Cuts a short span wherever its tokens begin to see other pages. Each token's pages are then
/// shared out, and so its sums rounded, as they would be in a step of its own.
fn runs_of(mut positions: Range<usize>, window: usize) -> impl Iterator<Item = Range<usize>> {
    let is_short = positions.len() <= SHORT_SPAN_ROWS;
    let seen = move |position: usize| pages_seen(position..position + 1, window);
    std::iter::from_fn(move || {
        let start = positions.next()?;
        let change = positions
            .clone()
            .find(|&at| is_short && seen(at) != seen(start));
        positions.start = change.unwrap_or(positions.end);
        Some(start..positions.start)
    })
}

/// One KV head of a [`Tile`].
struct Task<'a> {
    tile: &'a Tile,
    kv_head: usize,
    /// A slab, already scaled, with the head's queries for each token.
    queries: &'a [Line],
    /// Room for a line for each query.
    scores: &'a mut [Line],
    out: (&'a mut [Line], &'a mut [Softmax]),
}

#[derive(Default)]
struct Buffers {
    /// Each row's queries, keys and values.
    projected: Vec<f32>,
    tiles: Vec<Tile>,
    /// A slab for each task.
    weighted: Vec<Line>,
    softmax: Vec<Softmax>,
}

/// One block's attention for one step.
struct Pass<'a> {
    shape: AttentionShape,
    batch: &'a Batch,
    team: &'a mut Team,
    buffers: &'a mut Buffers,
    /// The last indexer's selection.
    selected: &'a [u32],
}

impl Pass<'_> {
    /// The widths of a row's queries, of its keys or values, and of all three.
    fn widths(&self) -> [usize; 3] {
        let shape = self.shape;
        let [queries, keys] = [shape.heads, shape.kv_heads].map(|it| it * shape.head_size);
        let values = if shape.latent.is_some() { 0 } else { keys };
        [queries, keys, queries + keys + values]
    }

    /// Stores the keys and values of [`Buffers::projected`], and attends with its queries.
    fn run(&mut self, cache: &mut Cache, sinks: Option<&[f32]>, out: &mut [f32]) {
        let caches = match cache {
            Cache::Dense(caches) => caches,
            Cache::Sparse(cache) => return cache.run(self, sinks, out),
        };
        self.store(caches);
        self.plan();
        self.attend(caches);
        self.merge(sinks, out);
    }

    fn window(&self) -> usize {
        self.shape.window.unwrap_or(usize::MAX)
    }

    /// Normalises, rotates and scales.
    fn position(&mut self, block: &Attention, product: &Product, rotations: &mut Rotations) {
        let [query_width, key_width, width] = self.widths();
        if let Some(rope) = &block.rope {
            rotations.prepare(rope, self.batch);
        }
        let projected = reuse(&mut self.buffers.projected, self.batch.rows() * width);
        self.team
            .for_each_row(projected, width, |row, projected, worker| {
                let (queries, rest) = projected.split_at_mut(query_width);
                let (keys, values) = rest.split_at_mut(key_width);
                product.copy_row(2, row, values);
                if let Some(epsilon) = block.value_norm {
                    for head in values.chunks_mut(block.head_size) {
                        normalize_plainly(worker.core.isa, head, epsilon);
                    }
                }
                for (matrix, heads) in [&mut *queries, keys].into_iter().enumerate() {
                    product.copy_row(matrix, row, heads);
                    if let Some(norm) = block.query_key_norms.as_ref().map(|norms| &norms[matrix]) {
                        for run in heads.chunks_mut(norm.gain.len()) {
                            normalize(worker.core.isa, run, &norm.gain, norm.epsilon);
                        }
                    }
                    if block.rope.is_some() {
                        rotations.rotate(row, heads, block.head_size);
                    }
                }
                queries.iter_mut().for_each(|query| *query *= block.scale);
            });
    }

    fn store(&mut self, caches: &mut [HeadCache]) {
        let ([query_width, key_width, width], window) = (self.widths(), self.window());
        let (size, batch, projected) = (self.shape.head_size, self.batch, &self.buffers.projected);
        let sliding = self.shape.window;
        self.team
            .for_each(caches.iter_mut().enumerate(), |(head, cache), _| {
                let mut rows = projected
                    .chunks(width)
                    .map(|row| &row[query_width + head * size..]);
                for span in &batch.spans {
                    let (pages, start, end) = (span.page_table(sliding), span.start, span.end());
                    cache.allocate(pages, (start + 1).saturating_sub(window)..end);
                    for (position, row) in (start..end).zip(&mut rows) {
                        let value = row[key_width..].get(..size).unwrap_or_default();
                        cache.store(pages, position, &row[..size], value);
                    }
                }
            });
    }

    /// Cuts spans into slabs of queries. If that leaves threads idle, it cuts their pages too.
    fn plan(&mut self) {
        let AttentionShape {
            heads,
            kv_heads,
            group,
            ..
        } = self.shape;
        let (window, most_tokens) = (self.window(), (SLAB_ROWS / group.min(heads)).max(1));
        let slabs = self.batch.spans.iter().map(|span| match span.tokens.len() {
            ..=SHORT_SPAN_ROWS => 1,
            tokens => tokens.div_ceil(most_tokens),
        });
        let parts = (4 * self.team.threads() - 3).div_ceil(slabs.sum::<usize>() * kv_heads);
        self.buffers.tiles.clear();
        let (mut row, mut earlier) = (0, 0);
        for (span, Span { tokens, start, .. }) in self.batch.spans.iter().enumerate() {
            let runs = runs_of(*start..start + tokens.len(), window);
            for positions in runs.flat_map(|run| even_parts(run, most_tokens)) {
                let (first_position, rows) = (positions.start, row..row + positions.len());
                let pages = pages_seen(positions.clone(), window);
                let most_pages = pages.len().div_ceil(parts).max(PART_PAGES);
                for pages in even_parts(pages, most_pages) {
                    let rows = rows.clone();
                    self.buffers.tiles.push(Tile {
                        span,
                        rows,
                        first_position,
                        pages,
                        earlier,
                    });
                    earlier += positions.len();
                }
                row = rows.end;
            }
        }
    }

    fn attend(&mut self, caches: &[HeadCache]) {
        let (shape, window, batch) = (self.shape, self.window(), self.batch);
        self.for_each_task(|task, core| {
            let queries = Queries {
                lines: task.queries,
                group: shape.heads_of(task.kv_head).len(),
                first_position: task.tile.first_position,
                window,
                cache: &caches[task.kv_head],
                table: batch.spans[task.tile.span].page_table(shape.window),
            };
            queries.attend(core, task.tile.pages.clone(), task.scores, task.out);
        });
    }

    fn for_each_task(&mut self, run: impl Fn(Task, &Core) + Sync) {
        let shape @ AttentionShape {
            heads, head_size, ..
        } = self.shape;
        let [strips, value_strips] = [head_size, shape.value_size()].map(|it| it.div_ceil(LINE));
        let width = self.widths()[2];
        let Buffers {
            projected,
            tiles,
            weighted,
            softmax,
        } = &mut *self.buffers;
        let queries = heads * tiles.iter().map(|tile| tile.rows.len()).sum::<usize>();
        let (mut weighted, mut softmax) = (
            reuse(weighted, queries * value_strips),
            reuse(softmax, queries),
        );
        let tasks = tiles
            .iter()
            .flat_map(|tile| (0..shape.kv_heads).map(move |kv_head| (tile, kv_head)));
        let tasks = tasks.map(|(tile, kv_head)| {
            let rows = tile.rows.len() * shape.heads_of(kv_head).len();
            let out = (
                take(&mut weighted, rows * value_strips),
                take(&mut softmax, rows),
            );
            (tile, kv_head, out)
        });
        self.team.for_each(tasks, |(tile, kv_head, out), worker| {
            let heads = shape.heads_of(kv_head);
            let (group, rows) = (heads.len(), tile.rows.len() * heads.len());
            let lines = reuse(&mut worker.lines, (strips + 1) * rows);
            let (lines, scores) = lines.split_at_mut(strips * rows);
            for row in 0..rows {
                let (token, head) = (tile.rows.start + row / group, heads.start + row % group);
                let query = &projected[token * width + head * head_size..][..head_size];
                for (strip, values) in query.chunks(LINE).enumerate() {
                    lines[strip * rows + row] = Line::padded(values);
                }
            }
            let task = Task {
                tile,
                kv_head,
                queries: lines,
                scores,
                out,
            };
            run(task, &worker.core);
        });
    }

    /// Joins each query's parts and its sink into one softmax.
    fn merge(&mut self, sinks: Option<&[f32]>, out: &mut [f32]) {
        let (shape, heads, head_size) = (self.shape, self.shape.heads, self.shape.value_size());
        let strips = head_size.div_ceil(LINE);
        let Buffers {
            tiles,
            weighted,
            softmax,
            ..
        } = &*self.buffers;
        self.team
            .for_each_row(out, heads * head_size, |row, out, _| {
                let tiles = &tiles[tiles.partition_point(|tile| tile.rows.end <= row)..];
                let tiles = &tiles[..tiles.partition_point(|tile| tile.rows.start <= row)];
                let (tokens, token) = (tiles[0].rows.len(), row - tiles[0].rows.start);
                out.fill(0.0);
                for (head, out) in out.chunks_mut(head_size).enumerate() {
                    let group = shape.heads_of(shape.kv_head_of(head));
                    let (rows, place) = (
                        tokens * group.len(),
                        token * group.len() + head - group.start,
                    );
                    let tasks = tiles
                        .iter()
                        .map(|tile| tile.earlier * heads + group.start * tokens);
                    let sink = sinks.map(|sinks| Softmax {
                        reference: sinks[head],
                        sum: 1.0,
                    });
                    let parts = tasks.clone().map(|task| softmax[task + place]).chain(sink);
                    let largest = parts
                        .clone()
                        .map(|part| part.reference)
                        .fold(f32::MIN, f32::max);
                    let share = |part: Softmax| (part.reference - largest).exp();
                    let total: f32 = parts.map(|part| part.sum * share(part)).sum();
                    for task in tasks {
                        let factor = share(softmax[task + place]) / total;
                        for (strip, out) in out.chunks_mut(LINE).enumerate() {
                            let line = &weighted[task * strips + strip * rows + place];
                            out.iter_mut()
                                .zip(line.iter())
                                .for_each(|(out, x)| *out += factor * x);
                        }
                    }
                }
            });
    }
}
