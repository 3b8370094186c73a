//! The simplest driver of the decoder.

use std::sync::Arc;

use super::{Batch, Decoder, Stop};
use crate::{
    device::{Device, LoadedHead, LoadedShard},
    error::Result,
    grouped::Rows,
    model::Model,
};

/// A whole model on one device, with no ranks: for testing devices.
pub(crate) struct Standalone {
    decoder: Decoder,
    layers: Vec<LoadedShard>,
    head: LoadedHead,
}

impl Standalone {
    /// Moves all of `model` to `device`.
    pub(crate) fn load(device: &Device, model: &Arc<Model>) -> Result<Self> {
        let layers = model
            .layers()
            .map(|(l, _)| device.load_shard(&l.parcel(&l.pieces())?));
        Ok(Self {
            decoder: Decoder::load(device, model)?,
            layers: layers.collect::<Result<_>>()?,
            head: device.load_head(&model.head)?,
        })
    }

    /// Runs one step, and returns the logits of the rows that asked for them.
    pub(crate) fn logits(&self, batch: &Batch) -> Result<Rows> {
        let mut step = self.decoder.begin(batch)?;
        loop {
            match step.advance()? {
                Stop::FeedForward(layer) => step.feed_forward(&self.layers[layer])?,
                Stop::Head => return step.logits(&self.head),
                Stop::Done => return Ok(Rows::zeros(0, self.decoder.model.vocabulary())),
            }
        }
    }
}
