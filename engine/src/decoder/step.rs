//! A batch on its way through a decoder's blocks.

use std::sync::Arc;

use super::program::{Instruction, Program};
use crate::{
    error::{Error, Result, ensure, expect_size},
    grouped::{Partial, PostReduce, Routes, Rows, reduce},
    model::{Batch, Extras},
    placement::{LoadedHead, LoadedShard, PlacedActivations, PlacedBackbone},
};

/// What a [`Step`] is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The output of this entry of [`Model::layers`](crate::Model::layers): call [`Step::route`]
    /// then [`Step::add`], or [`Step::feed_forward`].
    FeedForward(usize),
    /// The output of a mixer that is divided by heads: call [`Step::mixer_partial`], reduce all
    /// members' partials, and call [`Step::add`].
    Mixer,
    /// The output head: call [`Step::final_rows`] or [`Step::logits`].
    Head,
    /// The next stage, since the decoder ends before the model does: call [`Step::residual`].
    End,
    /// Nothing: the decoder ends the model, and no row of the batch needs logits.
    Done,
}

/// A batch on its way through a decoder's blocks.
pub struct Step {
    backbone: Arc<PlacedBackbone>,
    program: Arc<Program>,
    activations: PlacedActivations,
    /// The instruction that it is at.
    next: usize,
    /// Whether the divided mixer that it is at has run. A second run would advance its state twice.
    has_mixed: bool,
    /// Present until the rows that need no logits are dropped, in a decoder that ends the model.
    pruning: Option<Pruning>,
    /// Present if the next stage takes more than the residual.
    onward: Option<Onward>,
}

/// Once no row affects another, only those that need logits go on.
struct Pruning {
    kept_rows: Vec<usize>,
    /// The instruction before which the others are dropped.
    at: usize,
}

struct Onward {
    batch: Batch,
    /// Rows of the n-gram table that no layer here has used.
    ngrams: Option<Rows>,
}

impl Step {
    pub(super) fn begin(
        backbone: &Arc<PlacedBackbone>,
        program: &Arc<Program>,
        batch: &Batch,
        input: Rows,
    ) -> Result<Self> {
        let hidden = backbone.outline.hidden;
        let (residual, mut extras) = program.input.split(batch, hidden, input)?;
        let output = program.output;
        let onward = (output.ngrams > 0 || output.selection.is_some()).then(|| Onward {
            batch: batch.clone(),
            ngrams: extras.ngrams.take_if(|_| output.ngrams > 0),
        });
        Ok(Self {
            backbone: backbone.clone(),
            program: program.clone(),
            activations: PlacedActivations::begin(backbone, batch, residual, extras)?,
            next: 0,
            has_mixed: false,
            pruning: program.end_of_mixing().map(|at| Pruning {
                kept_rows: batch.output_rows(),
                at,
            }),
            onward,
        })
    }

    /// Runs up to the next block that needs something from outside the decoder.
    pub fn advance(&mut self) -> Result<Stop> {
        loop {
            if let Some(pruning) = self.pruning.take_if(|it| it.at == self.next) {
                self.activations.keep(&pruning.kept_rows)?;
            }
            if self.activations.rows() == 0 {
                return Ok(Stop::Done);
            }
            match self.program.instructions.get(self.next) {
                Some(&Instruction::Mix(mixer)) => self.activations.mix(mixer)?,
                Some(Instruction::Divert) => self.activations.divert()?,
                Some(&Instruction::NormalizeOutput(norm)) => {
                    self.activations.normalize_output(norm)?
                }
                Some(&Instruction::ReadStreams(connection)) => {
                    self.activations.read_streams(connection)?
                }
                Some(Instruction::WriteStreams) => self.activations.write_streams()?,
                Some(Instruction::MixDivided { .. }) => return Ok(Stop::Mixer),
                Some(Instruction::FeedForward(block)) => {
                    let first = self.backbone.outline.feed_forwards.start;
                    return Ok(Stop::FeedForward(first + block));
                }
                None if self.program.ends_model => return Ok(Stop::Head),
                None => return Ok(Stop::End),
            }
            self.next += 1;
        }
    }

    /// What this member's heads contribute to the mixer that the step stopped at, and the mixer's
    /// output bias, which is the same on every member.
    pub fn mixer_partial(&mut self) -> Result<(Partial, PostReduce)> {
        let Some(Instruction::MixDivided { mixer, output_bias }) =
            self.program.instructions.get(self.next)
        else {
            return Err(Error::Input("the step has not stopped at a mixer".into()));
        };
        ensure(!self.has_mixed, "the step has already run this mixer")?;
        let (count, hidden) = (self.activations.rows(), self.backbone.outline.hidden);
        let partial = match mixer {
            Some(mixer) => Partial(self.activations.mixer_output(*mixer)?),
            None => Partial::zeros(count, hidden),
        };
        self.has_mixed = true;
        Ok((
            partial,
            PostReduce::of_bias(count, hidden, output_bias.as_deref())?,
        ))
    }

    /// The input of the feed-forward block that the step stopped at.
    pub fn route(&mut self) -> Result<(Rows, Routes)> {
        let block = self.feed_forward_block()?;
        self.activations.route(block)
    }

    /// Takes the reduced output of the feed-forward block or the mixer that the step stopped at.
    pub fn add(&mut self, output: &Rows) -> Result<()> {
        if !self.has_mixed {
            self.feed_forward_block()?;
        }
        let (count, hidden) = (self.activations.rows(), self.backbone.outline.hidden);
        expect_size("the width of a layer's output", output.width(), hidden)?;
        expect_size(
            "the number of rows in a layer's output",
            output.count(),
            count,
        )?;
        self.activations.add(output)?;
        self.has_mixed = false;
        self.next += 1;
        Ok(())
    }

    /// Computes the feed-forward block that the step stopped at from a shard of all its experts. If
    /// that lies on the decoder's GPU, neither rows nor routes visit the host.
    pub fn feed_forward(&mut self, whole: &LoadedShard) -> Result<()> {
        let (block, outline) = (self.feed_forward_block()?, &self.backbone.outline);
        let routing = &outline.routings[block];
        whole.check_layer(outline.hidden, routing.experts())?;
        if self.activations.try_feed_forward(block, whole)? {
            self.next += 1;
            return Ok(());
        }
        let (rows, routes) = self.activations.route(block)?;
        let post_reduce = routing.down_biases.post_reduce(&routes)?;
        self.add(&reduce([whole.partial(&rows, &routes)?], post_reduce)?)
    }

    /// The next stage's input.
    pub fn residual(mut self) -> Result<Rows> {
        let is_at_end = self.is_past_all_blocks() && !self.program.ends_model;
        ensure(is_at_end, "the step has not stopped at the end of a stage")?;
        let Some(Onward { batch, ngrams }) = self.onward else {
            return self.activations.finish();
        };
        let output = self.program.output;
        let selected = match output.has_selected(&batch) {
            true => self.activations.selected()?,
            false => Vec::new(),
        };
        let residual = self.activations.finish()?;
        Ok(output.join(&batch, residual, &Extras { ngrams, selected }))
    }

    /// The output head's input, for the rows that need logits.
    pub fn final_rows(self) -> Result<Rows> {
        self.check_at_head()?;
        self.activations.finish()
    }

    /// The logits from the whole output head.
    pub fn logits(self, head: &LoadedHead) -> Result<Rows> {
        self.check_at_head()?;
        head.check_width(self.backbone.outline.hidden)?;
        self.activations.logits(head)
    }

    /// Whether [`Step::advance`] has left it with rows, and has none still to drop.
    fn has_stopped(&self) -> bool {
        let must_prune = self.pruning.as_ref().is_some_and(|it| it.at == self.next);
        self.activations.rows() > 0 && !must_prune
    }

    fn is_past_all_blocks(&self) -> bool {
        self.has_stopped() && self.next == self.program.instructions.len()
    }

    fn check_at_head(&self) -> Result<()> {
        let is_at_head = self.is_past_all_blocks() && self.program.ends_model;
        ensure(is_at_head, "the step has not stopped at the output head")
    }

    fn feed_forward_block(&self) -> Result<usize> {
        match self.program.instructions.get(self.next) {
            Some(&Instruction::FeedForward(block)) if self.has_stopped() => Ok(block),
            _ => Err(Error::Input(
                "the step has not stopped at a feed-forward block".into(),
            )),
        }
    }
}
