//! Models that only guess tokens for another: a small model, or the other's own MTP layer.

use std::sync::Arc;

use super::{Model, Norm};
use crate::{
    cost::Demand,
    grouped::{ExpertLayer, Rows},
    weights::Matrix,
};

/// What a [`DraftDecoder`](crate::DraftDecoder) runs.
#[derive(Clone, Debug)]
pub struct DraftModel {
    pub(crate) model: Arc<Model>,
    /// Present in an MTP layer, whose `model` is that one layer.
    pub(crate) mtp_input: Option<MtpInput>,
}

/// How a multi-token prediction (MTP) layer joins a token's embedding `e` to the main model's final
/// row `h` for the token before: `projection * [embedding_norm(e), hidden_norm(h)]`.
#[derive(Clone, Debug)]
pub(crate) struct MtpInput {
    pub embedding_norm: Norm,
    pub hidden_norm: Norm,
    /// `[hidden, 2 * hidden]`.
    pub projection: Matrix,
}

impl DraftModel {
    /// A whole model in the role of a draft.
    pub fn new(model: Model) -> Self {
        Self {
            model: model.into(),
            mtp_input: None,
        }
    }

    /// Its layers, embedding and output head.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Whether it is an MTP layer, and so needs the main model's final rows.
    pub fn is_mtp(&self) -> bool {
        self.mtp_input.is_some()
    }

    /// The size of the weights that a device holds for it.
    pub fn bytes(&self) -> u64 {
        let projection = self.mtp_input.iter().map(|it| it.projection.bytes());
        self.model.weight_bytes() + projection.sum::<usize>() as u64
    }
}

impl MtpInput {
    /// The projection's input.
    pub(crate) fn join(&self, embeddings: &Rows, hidden: &Rows) -> Rows {
        let width = embeddings.width();
        let mut joined = Rows::zeros(embeddings.count(), 2 * width);
        let inputs = embeddings.iter().zip(hidden.iter());
        for (row, (embedding, hidden)) in joined.values_mut().chunks_mut(2 * width).zip(inputs) {
            normalize(&self.embedding_norm, embedding, &mut row[..width]);
            normalize(&self.hidden_norm, hidden, &mut row[width..]);
        }
        joined
    }
}

fn normalize(norm: &Norm, row: &[f32], out: &mut [f32]) {
    let mean_square = row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32;
    let factor = (mean_square + norm.epsilon).sqrt().recip();
    for ((out, x), gain) in out.iter_mut().zip(row).zip(&norm.gain) {
        *out = x * factor * gain;
    }
}

impl Model {
    /// Its MTP layer, if the checkpoint has one.
    pub fn mtp(&self) -> Option<&DraftModel> {
        self.mtp.as_ref()
    }

    /// The size of all that devices hold of it.
    pub fn weight_bytes(&self) -> u64 {
        let experts: usize = self.layers().map(|(layer, _)| expert_bytes(layer)).sum();
        (self.backbone_bytes() + experts + self.head.bytes()) as u64
    }

    /// The weights that a step of `rows` rows is expected to read, in bytes.
    pub fn bytes_read(&self, rows: usize) -> f64 {
        let experts = self.layers().map(|(layer, routes)| {
            let all = Demand {
                bytes: expert_bytes(layer) as f64,
                operations: 0.0,
            };
            all.evenly_routed(layer.experts().len(), routes, rows).bytes
        });
        (self.backbone_bytes() + self.head.bytes()) as f64 + experts.sum::<f64>()
    }
}

fn expert_bytes(layer: &ExpertLayer) -> usize {
    layer.pieces().iter().map(|piece| layer.bytes(piece)).sum()
}
