//! The order of a decoder's blocks.

use std::ops::Range;

use crate::{
    model::{Backbone, BackboneBlock, Boundary},
    placement::Outline,
};

/// One block. Its index is into the [`Outline`] of the decoder's backbone.
pub(super) enum Instruction {
    Mix(usize),
    MixDivided {
        /// This member's heads, if it has any.
        mixer: Option<usize>,
        output_bias: Option<Vec<f32>>,
    },
    FeedForward(usize),
    /// Keeps the next block's output from the residual.
    Divert,
    NormalizeOutput(usize),
    /// Gives the next block its input from the residual streams.
    ReadStreams(usize),
    WriteStreams,
}

#[derive(Default)]
pub(super) struct Program {
    pub layers: Range<usize>,
    pub input: Boundary,
    pub instructions: Vec<Instruction>,
    pub output: Boundary,
    /// Whether its last layer is the model's.
    pub ends_model: bool,
}

impl Program {
    /// The instructions of `layer`, which is about to follow `outline`.
    pub(super) fn compile(layer: &Backbone, outline: &Outline) -> Vec<Instruction> {
        let take = |next: &mut usize| std::mem::replace(next, *next + 1);
        let (mut mixers, mut routings) = (outline.mixers.len(), outline.routings.len());
        let (mut norms, mut connections) = (outline.output_norms, outline.connections.len());
        let mut instruction = |block: &BackboneBlock| match block {
            BackboneBlock::Mixer(_) => Instruction::Mix(take(&mut mixers)),
            BackboneBlock::DividedMixer { heads, output_bias } => Instruction::MixDivided {
                mixer: heads.as_ref().map(|_| take(&mut mixers)),
                output_bias: output_bias.clone(),
            },
            BackboneBlock::FeedForward(_) => Instruction::FeedForward(take(&mut routings)),
            BackboneBlock::OutputNorm(_) => Instruction::NormalizeOutput(take(&mut norms)),
            BackboneBlock::Connection(_) => Instruction::ReadStreams(take(&mut connections)),
        };
        let mut instructions = Vec::new();
        for block in &layer.0.blocks {
            if matches!(block, BackboneBlock::OutputNorm(_)) {
                instructions.insert(instructions.len() - 1, Instruction::Divert);
            }
            instructions.push(instruction(block));
            if block.has_output() && layer.0.input.streams > 1 {
                instructions.push(Instruction::WriteStreams);
            }
        }
        instructions
    }

    /// The instruction from which on no row affects another, here or in a later stage.
    pub(super) fn end_of_mixing(&self) -> Option<usize> {
        let mixes =
            |it: &Instruction| matches!(it, Instruction::Mix(_) | Instruction::MixDivided { .. });
        let end = self
            .instructions
            .iter()
            .rposition(mixes)
            .map_or(0, |last| last + 1);
        let is_diverted = matches!(
            self.instructions.get(end),
            Some(Instruction::NormalizeOutput(_) | Instruction::WriteStreams)
        );
        self.ends_model.then_some(end + usize::from(is_diverted))
    }
}
