//! Latent attention, between its projections.

use super::{Pass, cache::HeadCache, rope::Rotations};
use crate::{
    cpu::{
        matmul::{Input, Packed, Product, pack},
        mixers::pass::{CpuMixer, MixerPass},
        norm::normalize,
        tasks::{Team, reuse},
    },
    error::Result,
    model::{LatentAttention, MixerKind},
    weights::Linear,
};

pub(in crate::cpu::mixers) struct CpuLatentAttention {
    block: LatentAttention,
    /// One matrix or none.
    query_up: Vec<Packed>,
    /// One matrix for each head.
    key_up: Vec<Packed>,
    value_up: Vec<Packed>,
    cache: [HeadCache; 1],
}

#[derive(Default)]
struct Buffers {
    product: Product,
    /// Each head's query.
    queries: Vec<f32>,
    /// The input of the next product.
    input: Vec<f32>,
}

impl CpuLatentAttention {
    pub(in crate::cpu::mixers) fn load(block: &LatentAttention) -> Result<Self> {
        let by_head = |linear: &Linear| {
            let rows = linear.weight.rows() / block.heads;
            let head = |head| linear.slice_rows(head * rows..(head + 1) * rows);
            pack(Vec::from_iter((0..block.heads).map(head)).iter(), 1)
        };
        let mut loaded = Self {
            block: block.clone(),
            query_up: (block.query_up.as_ref())
                .map_or(Ok(Vec::new()), |it| pack([&it.linear].into_iter(), 1))?,
            key_up: by_head(&block.key_up)?,
            value_up: by_head(&block.value_up)?,
            cache: [HeadCache::new(block.shape())],
        };
        loaded.block.forget_weights();
        Ok(loaded)
    }

    /// Fills [`Buffers::queries`].
    fn queries(&self, team: &mut Team, projected: &Product, rows: usize, buffers: &mut Buffers) {
        let mut product = projected;
        if let Some(up) = &self.block.query_up {
            let (norm, width) = (&up.norm, up.norm.gain.len());
            let input = reuse(&mut buffers.input, rows * width);
            team.for_each_row(input, width, |row, input, worker| {
                projected.copy_row(0, row, input);
                normalize(worker.core.isa, input, &norm.gain, norm.epsilon);
            });
            buffers
                .product
                .compute(team, &self.query_up, Input::new(input, width));
            product = &buffers.product;
        }
        let width = self.block.heads * self.block.query_size();
        let queries = reuse(&mut buffers.queries, rows * width);
        team.for_each_row(queries, width, |row, queries, _| {
            product.copy_row(0, row, queries)
        });
    }

    /// Leaves each head's query in the latent's space in [`Buffers::product`].
    fn absorb(&self, team: &mut Team, rows: usize, buffers: &mut Buffers) {
        let (plain, size) = (self.block.plain_size(), self.block.query_size());
        let input = reuse(&mut buffers.input, rows * self.block.heads * plain);
        for (part, query) in input.chunks_mut(plain).zip(buffers.queries.chunks(size)) {
            part.copy_from_slice(&query[..plain]);
        }
        buffers
            .product
            .compute_each(team, &self.key_up, Input::new(input, plain));
    }

    /// Gives `pass` each row's queries and its key.
    fn position(
        &self,
        pass: &mut Pass,
        projected: &Product,
        rotations: &Rotations,
        buffers: &Buffers,
    ) {
        let (block, [query_width, size, width]) = (&self.block, pass.widths());
        let (rank, rope, norm) = (block.rank(), block.rope_size(), &block.latent_norm);
        let all = reuse(&mut pass.buffers.projected, pass.batch.rows() * width);
        pass.team.for_each_row(all, width, |row, heads, worker| {
            let (queries, key) = heads.split_at_mut(query_width);
            projected.copy_row(1, row, key);
            normalize(worker.core.isa, &mut key[..rank], &norm.gain, norm.epsilon);
            let given = buffers
                .queries
                .chunks(block.query_size())
                .skip(row * block.heads);
            for (head, (query, given)) in queries.chunks_mut(size).zip(given).enumerate() {
                buffers.product.copy_row(head, row, &mut query[..rank]);
                query[rank..][..rope].copy_from_slice(&given[block.plain_size()..]);
                query.iter_mut().for_each(|it| *it *= block.scale);
            }
            for head in heads.chunks_mut(size) {
                rotations.rotate(row, &mut head[rank..][..rope], rope);
                head[rank + rope..].fill(0.0);
            }
        });
    }
}

impl CpuMixer for CpuLatentAttention {
    fn mix(&mut self, step: MixerPass<'_>, out: &mut [f32]) {
        let (rows, heads, rank) = (step.batch.rows(), self.block.heads, self.block.rank());
        let (buffers, of_pass): &mut (Buffers, super::Buffers) = step.device_scratch.get();
        self.queries(step.team, step.projected, rows, buffers);
        self.absorb(step.team, rows, buffers);

        let rotations: &mut Rotations = step.step_scratch.get();
        rotations.prepare(&self.block.rope, step.batch);
        let mut pass = Pass {
            shape: self.block.shape(),
            batch: step.batch,
            team: step.team,
            buffers: of_pass,
        };
        self.position(&mut pass, step.projected, rotations, buffers);
        let attended = reuse(&mut buffers.input, rows * heads * rank);
        pass.run(&mut self.cache, None, attended);

        let (product, size) = (&mut buffers.product, self.block.value_size());
        product.compute_each(pass.team, &self.value_up, Input::new(attended, rank));
        pass.team.for_each_row(out, heads * size, |row, out, _| {
            for (head, value) in out.chunks_mut(size).enumerate() {
                product.copy_row(head, row, value);
            }
        });
    }
}
