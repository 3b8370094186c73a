//! A draft model, whole on one machine.

use super::{Decoder, Stop};
use crate::{
    error::{Error, Result, expect_size},
    grouped::Rows,
    model::{Batch, DraftModel},
    placement::{DecoderSite, LoadedHead, LoadedShard, Offload, Placer},
};

/// A [`DraftModel`] with its experts, its output head and a KV cache of its own.
pub struct DraftDecoder {
    draft: DraftModel,
    decoder: Decoder,
    experts: Vec<LoadedShard>,
    head: LoadedHead,
    /// An MTP layer's. Like a head, it is one plain product.
    projection: Option<LoadedHead>,
}

/// What a [`DraftDecoder`] gives for the rows that need logits.
pub struct DraftOutput {
    /// The logits.
    pub logits: Rows,
    /// The output head's input, from which an MTP layer goes on to the next token.
    pub hidden: Rows,
}

impl DraftDecoder {
    /// Moves all of `draft` to the main device of `placer`.
    pub fn load(placer: &Placer, draft: &DraftModel) -> Result<Self> {
        let (model, none) = (draft.model(), Offload::default());
        let mut decoder = placer.begin_decoder(DecoderSite::Gpu);
        for layer in 0..model.layer_count() {
            decoder.push(&model.backbone(layer, &[1.0], 0)?)?;
        }
        let experts = model
            .layers()
            .map(|(layer, _)| placer.load_shard(&layer.shard(&layer.pieces())?, &none));
        let projection =
            (draft.mtp_input.as_ref()).map(|it| placer.load_head(&it.projection, &none));
        Ok(Self {
            draft: draft.clone(),
            decoder: decoder.finish()?,
            experts: experts.collect::<Result<_>>()?,
            head: placer.load_head(&model.head, &none)?,
            projection: projection.transpose()?,
        })
    }

    /// What it runs.
    pub fn draft(&self) -> &DraftModel {
        &self.draft
    }

    /// Runs one step. For each token, an MTP layer needs the final row of the token before it in
    /// `previous`, which any other model ignores.
    pub fn step(&self, batch: &Batch, previous: &Rows) -> Result<DraftOutput> {
        let model = self.draft.model();
        let mut rows = model.embed(batch)?;
        if let Some((input, projection)) =
            self.draft.mtp_input.as_ref().zip(self.projection.as_ref())
        {
            expect_size(
                "the width of the final rows",
                previous.width(),
                rows.width(),
            )?;
            expect_size("the number of final rows", previous.count(), rows.count())?;
            rows = projection.logits(&input.join(&rows, previous))?;
        }
        let mut step = self.decoder.begin(batch, rows)?;
        loop {
            match step.advance()? {
                Stop::FeedForward(block) => step.feed_forward(&self.experts[block])?,
                Stop::Head => break,
                Stop::Done => {
                    return Ok(DraftOutput {
                        logits: Rows::zeros(0, model.vocabulary()),
                        hidden: Rows::zeros(0, model.hidden()),
                    });
                }
                Stop::Mixer | Stop::End => {
                    return Err(Error::Input("a draft model cannot be divided".into()));
                }
            }
        }
        let hidden = step.final_rows()?;
        let mut logits = self.head.logits(&hidden)?;
        model.finish_logits(&mut logits);
        Ok(DraftOutput { logits, hidden })
    }
}
