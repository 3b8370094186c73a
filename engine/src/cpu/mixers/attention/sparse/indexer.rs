//! The indexer, after its projections. [`Indexer`] has the equations.

use std::ops::Range;

use super::{
    super::{query::PackedQueryUp, rope::Turn},
    compressor::{self, CpuCompressor},
    rows::Gathered,
};
use crate::{
    cpu::{
        matmul::{F16, Product, SLAB_ROWS, Strip, multiply_floats},
        mixers::pass::{CpuMixer, MixerPass},
        norm::normalize,
        simd::{Isa, LINE, Line, Simd, vectorized},
        tasks::{Team, Worker, even_parts, reuse, take},
    },
    error::Result,
    footprint::INDEX_SCORE_BYTES,
    model::{Batch, Indexer, MixerKind},
};

/// Runs of 32 entries in one task: enough to repay laying out its queries.
const TASK_BLOCKS: usize = 32;

pub(in crate::cpu::mixers) struct CpuIndexer {
    block: Indexer,
    query_up: Option<PackedQueryUp>,
    keys: CpuCompressor,
}

#[derive(Default)]
struct Buffers {
    compressor: compressor::Buffers,
    input: Vec<f32>,
    product: Product,
    /// Each row's queries, then its heads' weights.
    queries: Vec<f32>,
    /// For each tile and run of 32 entries, a line for each token.
    scores: Vec<Line>,
}

/// Consecutive tokens of one span, which all have to choose.
struct Tile<'a> {
    table: &'a [u32],
    first_row: usize,
    positions: Range<usize>,
    /// Of the last token.
    entries: usize,
}

impl Tile<'_> {
    fn lines(&self) -> usize {
        self.entries.div_ceil(LINE) * self.positions.len()
    }
}

impl CpuIndexer {
    pub(in crate::cpu::mixers) fn load(block: &Indexer) -> Result<Self> {
        let query_up = block.query_up.as_ref().map(PackedQueryUp::load);
        let mut loaded = Self {
            block: block.clone(),
            query_up: query_up.transpose()?,
            keys: CpuCompressor::new(&block.keys),
        };
        loaded.block.forget_weights();
        Ok(loaded)
    }

    /// Of a row of [`Buffers::queries`].
    fn width(&self) -> usize {
        self.block.heads * (self.block.keys.size() + 1)
    }

    fn queries(&self, team: &mut Team, batch: &Batch, projected: &Product, buffers: &mut Buffers) {
        let (block, size) = (&self.block, self.block.keys.size());
        let (own, positions) = (
            block.keys.projections().len(),
            Vec::from_iter(batch.positions()),
        );
        let (product, matrix) = match &self.query_up {
            Some(up) => {
                let input = reuse(&mut buffers.input, positions.len() * up.rank());
                up.apply(team, projected, own, input, &mut buffers.product);
                (&buffers.product, 0)
            }
            None => (projected, own),
        };
        let queries = reuse(&mut buffers.queries, positions.len() * self.width());
        team.for_each_row(queries, self.width(), |row, queries, worker| {
            let (queries, weights) = queries.split_at_mut(block.heads * size);
            product.copy_row(matrix, row, queries);
            match block.head_weights {
                Some(_) => projected.copy_row(own + 1, row, weights),
                None => weights.fill(1.0),
            }
            let turn = (block.keys.rotary.as_ref()).map(|it| Turn::new(it, positions[row]));
            for query in queries.chunks_mut(size) {
                if let Some(norm) = &block.query_norm {
                    normalize(worker.core.isa, query, &norm.gain, norm.epsilon);
                }
                turn.iter().for_each(|turn| turn.apply(query));
            }
        });
    }

    fn tiles<'a>(&self, batch: &'a Batch) -> Vec<Tile<'a>> {
        let (selection, mut tiles) = (self.block.selects(), Vec::new());
        let most_tokens = (SLAB_ROWS / self.block.heads).max(1);
        for (span, rows) in batch.spans.iter().zip(batch.span_rows()) {
            let first = selection.first_sparse().clamp(span.start, span.end());
            tiles.extend(
                even_parts(first..span.end(), most_tokens).map(|positions| Tile {
                    table: &span.pages,
                    first_row: rows.start + positions.start - span.start,
                    entries: selection.entries(positions.end - 1),
                    positions,
                }),
            );
        }
        tiles
    }

    /// Fills `scores` for some runs of 32 entries, from the `first` run on.
    fn score(
        &self,
        worker: &mut Worker,
        tile: &Tile,
        queries: &[f32],
        first: usize,
        scores: &mut [Line],
    ) {
        let (heads, size, isa) = (self.block.heads, self.block.keys.size(), worker.core.isa);
        let (tokens, strips) = (tile.positions.len(), size.div_ceil(LINE));
        let rows = tokens * heads;
        let queries = &queries[tile.first_row * self.width()..][..tokens * self.width()];
        let (slab, dots) =
            reuse(&mut worker.lines, (strips + 1) * rows).split_at_mut(strips * rows);
        let each = queries.chunks(self.width());
        for (row, query) in each.flat_map(|it| it.chunks(size).take(heads)).enumerate() {
            for (strip, values) in query.chunks(LINE).enumerate() {
                slab[strip * rows + row] = Line::padded(values);
            }
        }
        let listed = first * LINE..tile.entries.min((first + scores.len() / tokens) * LINE);
        let keys = Vec::from_iter(listed.map(|entry| self.keys.entries.get(tile.table, entry)));
        let mut gathered = Gathered::new(strips, strips);
        for (scores, start) in scores.chunks_mut(tokens).zip((0..).step_by(LINE)) {
            let (own, next) = keys[start..].split_at(LINE.min(keys.len() - start));
            gathered.fill(isa, own, next);
            dots.fill(Line::ZERO);
            let strip = Strip::followed_by(bytemuck::cast_slice(&gathered.by_lane), &[]);
            multiply_floats::<F16>(isa, strip, slab, dots);
            let each = dots.chunks(heads).zip(queries.chunks(self.width()));
            for (score, (dots, row)) in scores.iter_mut().zip(each) {
                *score = weigh(isa, dots, &row[heads * size..]);
            }
        }
        worker.core.progress.tick();
    }

    /// Scores the rows of `tiles`, and fills in their `selected`.
    fn select(&self, team: &mut Team, tiles: &[Tile], buffers: &mut Buffers, selected: &mut [u32]) {
        let all = reuse(&mut buffers.scores, tiles.iter().map(Tile::lines).sum());
        let (mut rest, mut tasks) = (&mut *all, Vec::new());
        for tile in tiles {
            let parts =
                take(&mut rest, tile.lines()).chunks_mut(TASK_BLOCKS * tile.positions.len());
            tasks.extend(parts.enumerate().map(|(part, scores)| (tile, part, scores)));
        }
        team.for_each(tasks.into_iter(), |(tile, part, scores), worker| {
            self.score(worker, tile, &buffers.queries, part * TASK_BLOCKS, scores);
        });

        let selection = self.block.selects();
        let (mut rest, mut tasks) = (&*all, Vec::new());
        let mut lists = selected.chunks_mut(selection.budget).enumerate();
        for tile in tiles {
            let own = rest
                .split_off(..tile.lines())
                .expect("each tile was given its lines");
            let lists = lists.by_ref().skip_while(|(row, _)| *row < tile.first_row);
            for (token, (position, (_, list))) in tile.positions.clone().zip(lists).enumerate() {
                let lines = own[token..].iter().step_by(tile.positions.len());
                tasks.push((lines, selection.entries(position), list));
            }
        }
        team.for_each(tasks.into_iter(), |(lines, entries, list), _| {
            let scores = lines.flat_map(|line| line.0).take(entries);
            choose_best(scores, list);
        });
    }
}

impl CpuMixer for CpuIndexer {
    fn mix(&mut self, step: MixerPass<'_>, _: &mut [f32]) {
        let MixerPass {
            batch,
            team,
            projected,
            ..
        } = step;
        let buffers: &mut Buffers = step.device_scratch.get();
        (self.keys).advance(
            &self.block.keys,
            team,
            batch,
            projected,
            &mut buffers.compressor,
        );
        let tiles = self.tiles(batch);
        let Some(largest) = tiles.iter().map(Tile::lines).max() else {
            return;
        };
        self.queries(team, batch, projected, buffers);
        step.selected.resize(batch.rows() * self.block.budget, 0);
        for tiles in tiles.chunks((INDEX_SCORE_BYTES / size_of::<Line>() / largest).max(1)) {
            self.select(team, tiles, buffers, step.selected);
        }
    }
}

/// The sum of the positive parts of `dots`, by `weights`.
fn weigh(isa: Isa, dots: &[Line], weights: &[f32]) -> Line {
    #[inline(always)]
    fn sum<S: Simd>(simd: S, dots: &[Line], weights: &[f32]) -> Line {
        let mut sum = Line::ZERO;
        for (dots, &weight) in dots.iter().zip(weights) {
            for v in 0..S::VECTORS {
                let positive = simd.max(dots.get(simd, v), simd.splat(0.0));
                sum.set(
                    simd,
                    v,
                    simd.mul_add(positive, simd.splat(weight), sum.get(simd, v)),
                );
            }
        }
        sum
    }
    vectorized!(isa, |simd| sum(simd, dots, weights))
}

/// Fills `best` with the indices of the highest `scores`, in order. Of equals the first wins.
pub(super) fn choose_best(scores: impl Iterator<Item = f32>, best: &mut [u32]) {
    // Smaller is better: the score's bits, ordered and reversed, above the index.
    let ranked = scores.enumerate().map(|(index, score)| {
        let bits = (score + 0.0).to_bits();
        let worse = if bits >> 31 == 1 {
            bits
        } else {
            !bits & u32::MAX >> 1
        };
        u64::from(worse) << 32 | index as u64
    });
    let mut ranked = Vec::from_iter(ranked);
    ranked.select_nth_unstable(best.len() - 1);
    best.iter_mut()
        .zip(ranked)
        .for_each(|(index, ranked)| *index = ranked as u32);
    best.sort_unstable();
}
