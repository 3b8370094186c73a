//! A decoder, and how it is put together layer by layer.

use std::{ops::Range, sync::Arc};

use super::{program::Program, step::Step};
use crate::{
    error::{Error, Result, ensure, expect_size},
    grouped::{PostReduce, Routes, Rows},
    model::{Backbone, Batch, Routing},
    placement::{BackboneLoader, DecoderSite, PlacedBackbone, Placer},
};

impl Placer {
    /// Starts to load a decoder onto one of its devices.
    pub fn begin_decoder(&self, site: DecoderSite) -> DecoderLoader {
        DecoderLoader {
            backbone: self.begin_backbone(site),
            program: Program::default(),
        }
    }
}

/// A [`Decoder`] that takes its layers one by one, so that only one is ever in memory twice.
pub struct DecoderLoader {
    backbone: BackboneLoader,
    program: Program,
}

impl DecoderLoader {
    /// Moves the next layer to the device. It keeps no hold on the layer's matrices.
    pub fn push(&mut self, layer: &Backbone) -> Result<()> {
        if !self.program.layers.is_empty() {
            self.check_follows(layer)?;
        }
        let instructions = Program::compile(layer, self.backbone.outline());
        self.backbone.push(layer)?;
        let program = &mut self.program;
        if program.layers.is_empty() {
            program.input = layer.0.input;
        }
        program.output = layer.0.output;
        program.layers = layer.layer() - program.layers.len()..layer.layer() + 1;
        program.instructions.extend(instructions);
        program.ends_model = layer.0.final_norm.is_some();
        Ok(())
    }

    /// The decoder of the layers so far, of which there must be one.
    pub fn finish(self) -> Result<Decoder> {
        ensure(!self.program.layers.is_empty(), "a decoder needs a layer")?;
        Ok(Decoder {
            backbone: Arc::new(self.backbone.finish()?),
            program: Arc::new(self.program),
        })
    }

    fn check_follows(&self, layer: &Backbone) -> Result<()> {
        let outline = self.backbone.outline();
        ensure(
            !self.program.ends_model,
            "no layer can follow a model's last",
        )?;
        expect_size(
            "a decoder's next layer",
            layer.layer(),
            self.program.layers.end,
        )?;
        ensure(
            layer.0.input == self.program.output,
            "a layer does not take what the one before it gives",
        )?;
        expect_size("the width of a layer", layer.0.hidden, outline.hidden)?;
        expect_size(
            "the number of feed-forward blocks before a layer",
            layer.0.earlier_feed_forwards,
            outline.feed_forwards.end,
        )
    }
}

/// Consecutive layers of a model on a device, without their experts. Clones share the KV cache.
#[derive(Clone)]
pub struct Decoder {
    backbone: Arc<PlacedBackbone>,
    program: Arc<Program>,
}

impl Decoder {
    #[cfg(test)]
    pub(super) fn layers(&self) -> Range<usize> {
        self.program.layers.clone()
    }

    /// The entries of [`Model::layers`](crate::Model::layers) that lie in its layers.
    pub fn feed_forwards(&self) -> Range<usize> {
        self.backbone.outline.feed_forwards.clone()
    }

    /// The width of a block's input and output.
    pub fn hidden(&self) -> usize {
        self.backbone.outline.hidden
    }

    /// The width of the rows that a step begins with.
    pub fn input_width(&self) -> usize {
        self.program.input.width(self.hidden())
    }

    /// Starts a step on the embeddings of `batch`, or on the residual that the stage before left.
    /// Both are checked, since they may come from a peer. Several steps may be open at once.
    pub fn begin(&self, batch: &Batch, input: Rows) -> Result<Step> {
        batch.check()?;
        let outline = &self.backbone.outline;
        if outline.mixers.iter().any(|it| it.state_bytes() > 0) {
            batch.check_states_differ()?;
        }
        for router in outline.routings.iter().filter_map(|it| it.router.as_ref()) {
            ensure(
                batch.tokens().all(|token| router.knows(token)),
                "a token id is outside the vocabulary",
            )?;
        }
        let width = self.input_width();
        expect_size("the width of a step's rows", input.width(), width)?;
        expect_size("the number of a step's rows", input.count(), batch.rows())?;
        Step::begin(&self.backbone, &self.program, batch, input)
    }

    /// How many experts one of its [`Decoder::feed_forwards`] has.
    pub fn experts(&self, feed_forward: usize) -> Result<usize> {
        Ok(self.routing(feed_forward)?.experts())
    }

    /// The post-reduce term of one of its [`Decoder::feed_forwards`], for these routes.
    pub fn post_reduce(&self, feed_forward: usize, routes: &Routes) -> Result<PostReduce> {
        self.routing(feed_forward)?.down_biases.post_reduce(routes)
    }

    fn routing(&self, feed_forward: usize) -> Result<&Routing> {
        let held = self.feed_forwards();
        if !held.contains(&feed_forward) {
            return Err(Error::Input(format!(
                "the decoder has feed-forward blocks {held:?}, not {feed_forward}"
            )));
        }
        Ok(&self.backbone.outline.routings[feed_forward - held.start])
    }
}
