//! A residual of several streams. [`Connection`] has the equations.

use super::{
    Workspace,
    activation::{gate, logistic},
    matmul::{Input, Packed},
    norm::{mean_square, normalize_runs},
    simd::{Isa, LINE, vectorized},
    tasks::{Team, reuse},
};
use crate::{
    grouped::Rows,
    model::{Connection, LowRank, MAX_STREAMS, Sinkhorn},
};

pub(super) struct LoadedConnection {
    pub connection: Connection,
    /// Its [`Connection::products`].
    pub matrices: Vec<Packed>,
}

/// How one row's streams are read and written.
#[derive(Clone, Copy, Default)]
struct Weights {
    read: [f32; MAX_STREAMS],
    spread: [f32; MAX_STREAMS],
    /// `None` for the identity.
    carry: Option<Square>,
}

type Square = [[f32; MAX_STREAMS]; MAX_STREAMS];

pub(super) struct Streams {
    pub rows: Rows,
    /// For each row, from the last connection.
    weights: Vec<Weights>,
}

impl Streams {
    pub(super) fn new(rows: Rows) -> Self {
        let weights = Vec::new();
        Self { rows, weights }
    }

    /// The next block's input.
    pub(super) fn read(&mut self, workspace: &mut Workspace, loaded: &LoadedConnection) -> Rows {
        let count = self.rows.count();
        let mut input = Rows::zeros(count, self.rows.width() / loaded.connection.streams());
        self.weights.resize(count, Weights::default());
        match &loaded.connection {
            Connection::Sinkhorn(it) => {
                self.read_sinkhorn(workspace, it, &loaded.matrices, &mut input)
            }
            Connection::LowRank(it) => {
                self.read_low_rank(workspace, it, &loaded.matrices, &mut input)
            }
        }
        input
    }

    /// Takes in that block's `output`.
    pub(super) fn write(&mut self, team: &mut Team, output: &Rows) {
        let (width, hidden) = (self.rows.width(), output.width());
        team.for_each_row(self.rows.values_mut(), width, |row, streams, worker| {
            let (isa, weights) = (worker.core.isa, &self.weights[row]);
            if let Some(carry) = &weights.carry {
                let before = reuse(&mut worker.lines, width.div_ceil(LINE));
                let before: &mut [f32] = &mut bytemuck::cast_slice_mut(before)[..width];
                before.copy_from_slice(streams);
                streams.fill(0.0);
                for (to, stream) in streams.chunks_mut(hidden).enumerate() {
                    for (shares, earlier) in carry.iter().zip(before.chunks(hidden)) {
                        add_scaled(isa, stream, shares[to], earlier);
                    }
                }
            }
            for (stream, &share) in streams.chunks_mut(hidden).zip(&weights.spread) {
                add_scaled(isa, stream, share, &output.values()[row * hidden..]);
            }
        });
    }

    fn read_sinkhorn(
        &mut self,
        Workspace { team, product, .. }: &mut Workspace,
        block: &Sinkhorn,
        matrices: &[Packed],
        input: &mut Rows,
    ) {
        let (all, width, hidden) = (self.rows.values(), self.rows.width(), input.width());
        // The norm has no gain, so it may follow the product.
        product.compute(team, matrices, Input::new(all, width));
        team.for_each_row(&mut self.weights, 1, |row, weights, worker| {
            let mut logits = [0.0; MAX_STREAMS * (MAX_STREAMS + 2)];
            let logits = &mut logits[..block.bias.len()];
            product.copy_row(0, row, logits);
            let square = mean_square(worker.core.isa, &all[row * width..][..width]);
            let factor = (square + block.norm_epsilon).sqrt().recip();
            for ((logit, scale), bias) in logits.iter_mut().zip(&block.scales).zip(&block.bias) {
                *logit = *logit * factor * scale + bias;
            }
            weights[0] = sinkhorn_weights(block, logits);
        });
        team.for_each_row(input.values_mut(), hidden, |row, input, worker| {
            let streams = all[row * width..][..width].chunks(hidden);
            for (stream, &share) in streams.zip(&self.weights[row].read) {
                add_scaled(worker.core.isa, input, share, stream);
            }
        });
    }

    fn read_low_rank(
        &mut self,
        workspace: &mut Workspace,
        block: &LowRank,
        matrices: &[Packed],
        input: &mut Rows,
    ) {
        let Workspace {
            team,
            product,
            rows,
            ..
        } = workspace;
        let (all, width, hidden) = (self.rows.values(), self.rows.width(), input.width());
        let (rank, share) = (block.down.weight.rows(), (block.streams as f32).recip());
        let buffer = reuse(rows, all.len() + input.count() * rank);
        let (normalized, low) = buffer.split_at_mut(all.len());
        team.for_each_row(normalized, width, |row, streams, worker| {
            streams.copy_from_slice(&all[row * width..][..width]);
            normalize_runs(worker.core.isa, streams, hidden, &block.norm);
        });
        let (first, up) = matrices.split_at(matrices.len() - 1);
        product.compute(team, first, Input::new(normalized, width));
        team.for_each_row(low, rank, |row, low, _| {
            product.copy_row(0, row, low);
            low.iter_mut()
                .for_each(|x| *x *= share * logistic(*x * share));
        });
        if block.spread.is_some() {
            for (row, weights) in self.weights.iter_mut().enumerate() {
                product.copy_row(1, row, &mut weights.spread);
                weights.spread = weights.spread.map(|x| 2.0 * logistic(x * share));
                weights.carry = None;
            }
        }
        product.compute(team, up, Input::new(low, rank));
        team.for_each_row(normalized, width, |row, streams, worker| {
            gate(worker.core.isa, product.row(0, row), streams);
        });
        team.for_each_row(input.values_mut(), hidden, |row, input, worker| {
            for stream in normalized[row * width..][..width].chunks(hidden) {
                add_scaled(worker.core.isa, input, share, stream);
            }
        });
    }
}

fn sinkhorn_weights(block: &Sinkhorn, logits: &[f32]) -> Weights {
    let (count, epsilon) = (block.streams, block.epsilon);
    let (mut weights, mut runs) = (Weights::default(), logits.chunks(count));
    for (weight, &logit) in weights.read.iter_mut().zip(runs.next().unwrap_or_default()) {
        *weight = logistic(logit) + epsilon;
    }
    for (weight, &logit) in weights
        .spread
        .iter_mut()
        .zip(runs.next().unwrap_or_default())
    {
        *weight = 2.0 * logistic(logit);
    }
    let carry = &mut weights.carry.insert(Square::default())[..count];
    for (row, logits) in carry.iter_mut().zip(runs) {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
        for (share, logit) in row.iter_mut().zip(logits) {
            *share = (logit - largest).exp() / total + epsilon;
        }
    }
    for round in 0..block.rounds {
        for row in carry.iter_mut().filter(|_| round > 0) {
            let sum = row.iter().sum::<f32>() + epsilon;
            *row = row.map(|share| share / sum);
        }
        for column in 0..count {
            let sum = carry.iter().map(|row| row[column]).sum::<f32>() + epsilon;
            carry.iter_mut().for_each(|row| row[column] /= sum);
        }
    }
    weights
}

fn add_scaled(isa: Isa, sums: &mut [f32], factor: f32, values: &[f32]) {
    vectorized!(isa, |_| for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    });
}
