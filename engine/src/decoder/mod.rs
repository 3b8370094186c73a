//! The one decoder, for every family, device and weight format.
//!
//! A [`Step`] stops at each feed-forward block and hands out its rows and routes, so that whoever
//! drives it decides where the experts are computed.

mod batch;
#[cfg(test)]
mod standalone;

use std::sync::Arc;

pub use batch::{Batch, Span};
#[cfg(test)]
pub(crate) use standalone::Standalone;

use crate::{
    device::{Activations, LoadedHead, LoadedShard, Trunk},
    error::{Error, Result, expect_size},
    grouped::{Routes, Rows, reduce},
    model::{Block, FeedForward, Model},
};

/// A model's trunk on a device: everything but the experts and the output head.
#[derive(Clone)]
pub struct Decoder {
    model: Arc<Model>,
    trunk: Arc<dyn Trunk>,
}

impl Decoder {
    /// Moves the trunk of `model` to `device`.
    #[cfg(test)]
    pub(crate) fn load(device: &crate::Device, model: &Arc<Model>) -> Result<Self> {
        Ok(Self::new(model, device.0.load_trunk(model)?))
    }

    pub(crate) fn new(model: &Arc<Model>, trunk: Arc<dyn Trunk>) -> Self {
        Self {
            model: model.clone(),
            trunk,
        }
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Starts a step. Several may be open at once.
    pub fn begin(&self, batch: &Batch) -> Result<Step> {
        batch.check(self.model.vocabulary())?;
        let activations = self.trunk.clone().begin(batch, self.embed(batch)?)?;
        let mixes = |block: &Block| !matches!(block, Block::FeedForward(_));
        Ok(Step {
            model: self.model.clone(),
            activations,
            block: 0,
            layer: 0,
            rows: batch.rows(),
            outputs: Some(batch.output_rows()),
            mixing_ends: self
                .model
                .blocks
                .iter()
                .rposition(mixes)
                .map_or(0, |last| last + 1),
        })
    }

    fn embed(&self, batch: &Batch) -> Result<Rows> {
        let Model {
            embedding,
            embedding_scale,
            ..
        } = &*self.model;
        let mut rows = Rows::zeros(batch.rows(), embedding.columns());
        let tokens = batch
            .spans
            .iter()
            .flat_map(|span| &span.tokens)
            .map(|&id| id as usize);
        for (row, id) in rows
            .values_mut()
            .chunks_mut(embedding.columns())
            .zip(tokens)
        {
            embedding
                .format()
                .decode(&embedding.slice_rows(id..id + 1).read()?, row);
            row.iter_mut().for_each(|value| *value *= embedding_scale);
        }
        Ok(rows)
    }
}

/// What a [`Step`] is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The output of this entry of [`Model::layers`]: call [`Step::route`] then [`Step::add`], or
    /// [`Step::feed_forward`].
    FeedForward(usize),
    /// The output head: call [`Step::final_rows`] or [`Step::logits`].
    Head,
    /// Nothing: no row of the batch needs logits.
    Done,
}

/// A batch on its way through the blocks.
pub struct Step {
    model: Arc<Model>,
    activations: Box<dyn Activations>,
    block: usize,
    layer: usize,
    rows: usize,
    /// The rows that need logits, until the others have been dropped.
    outputs: Option<Vec<usize>>,
    /// From this block on, no row affects another.
    mixing_ends: usize,
}

impl Step {
    /// Runs up to the next block that needs weights from outside the trunk.
    pub fn advance(&mut self) -> Result<Stop> {
        loop {
            if let Some(outputs) = self.outputs.take_if(|_| self.block == self.mixing_ends) {
                if (1..self.rows).contains(&outputs.len()) {
                    self.activations.keep(&outputs)?;
                }
                self.rows = outputs.len();
            }
            match self.model.blocks.get(self.block) {
                _ if self.rows == 0 => return Ok(Stop::Done),
                None => return Ok(Stop::Head),
                Some(Block::FeedForward(_)) => return Ok(Stop::FeedForward(self.layer)),
                Some(_) => self.activations.mix(self.block)?,
            }
            self.block += 1;
        }
    }

    /// The input of the feed-forward block that the step stopped at.
    pub fn route(&mut self) -> Result<(Rows, Routes)> {
        self.stopped_at()?;
        self.activations.route(self.block)
    }

    /// Takes the reduced output of the feed-forward block that the step stopped at.
    pub fn add(&mut self, output: &Rows) -> Result<()> {
        self.stopped_at()?;
        expect_size(
            "the width of a layer's output",
            output.width(),
            self.model.hidden(),
        )?;
        expect_size(
            "the number of rows in a layer's output",
            output.count(),
            self.rows,
        )?;
        self.activations.add(output)?;
        self.leave_layer();
        Ok(())
    }

    /// Computes the block that the step stopped at from a parcel of its whole layer. If that lies
    /// on the trunk's GPU, neither rows nor routes visit the host.
    pub fn feed_forward(&mut self, whole: &LoadedShard) -> Result<()> {
        self.stopped_at()?;
        if self
            .activations
            .feed_forward(self.block, &*whole.resident)?
        {
            self.leave_layer();
            return Ok(());
        }
        let (rows, routes) = self.route()?;
        let post_reduce = self.stopped_at()?.experts.post_reduce(&routes)?;
        self.add(&reduce([whole.partial(&rows, &routes)?], post_reduce)?)
    }

    /// The output head's input, for the rows that need logits.
    pub fn final_rows(mut self) -> Result<Rows> {
        self.activations.final_rows()
    }

    /// The logits from the whole output head.
    pub fn logits(mut self, head: &LoadedHead) -> Result<Rows> {
        self.activations.logits(&*head.resident)
    }

    fn stopped_at(&self) -> Result<&FeedForward> {
        match self.model.blocks.get(self.block) {
            Some(Block::FeedForward(block)) => Ok(block),
            _ => Err(Error::Input(
                "the step has not stopped at a feed-forward block".into(),
            )),
        }
    }

    fn leave_layer(&mut self) {
        self.block += 1;
        self.layer += 1;
    }
}
