//! Latent attention, between its projections.

use super::{Cache, Pass, query::PackedQueryUp, rope::Rotations};
use crate::{
    cpu::{
        matmul::{Input, Packed, Product, pack_each},
        mixers::pass::{CpuMixer, MixerPass},
        norm::normalize,
        tasks::{Team, reuse},
    },
    error::Result,
    model::{LatentAttention, MixerKind},
};

pub(in crate::cpu::mixers) struct CpuLatentAttention {
    block: LatentAttention,
    query_up: Option<PackedQueryUp>,
    /// One matrix for each head.
    key_up: Vec<Packed>,
    value_up: Vec<Packed>,
    cache: Cache,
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
        let query_up = block.query_up.as_ref().map(PackedQueryUp::load);
        let mut loaded = Self {
            block: block.clone(),
            query_up: query_up.transpose()?,
            key_up: pack_each(&block.key_up, block.heads)?,
            value_up: pack_each(&block.value_up, block.heads)?,
            cache: Cache::new(block.shape(), block.selection),
        };
        loaded.block.forget_weights();
        Ok(loaded)
    }

    /// Fills [`Buffers::queries`].
    fn queries(&self, team: &mut Team, projected: &Product, rows: usize, buffers: &mut Buffers) {
        let mut product = projected;
        if let Some(up) = &self.query_up {
            let input = reuse(&mut buffers.input, rows * up.rank());
            up.apply(team, projected, 0, input, &mut buffers.product);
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
                rotations.rotate(row, &mut head[rank..][..rope], size);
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
            selected: step.selected,
        };
        self.position(&mut pass, step.projected, rotations, buffers);
        let attended = reuse(&mut buffers.input, rows * heads * rank);
        pass.run(&mut self.cache, None, attended);

        let (product, size) = (&mut buffers.product, self.block.value_size());
        product.compute_each(pass.team, &self.value_up, Input::new(attended, rank));
        pass.team.for_each_row(out, heads * size, |row, out, _| {
            product.copy_each(row, out, size);
        });
    }
}
