//! The layer for multi-token prediction (MTP) that some checkpoints have after their last.

use super::{Names, Parts};
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    model::{Block, DraftModel, Model, MtpInput},
};

/// Where an MTP layer's tensors lie.
struct Places<'a> {
    /// Its blocks, named as in any other layer.
    layer: Loader<'a>,
    /// What only an MTP layer has.
    extras: Loader<'a>,
    /// Whether those have Qwen's names in place of DeepSeek's.
    is_qwen: bool,
}

impl<'a> Places<'a> {
    fn extra(&self, qwen: &str, usual: Name) -> Loader<'a> {
        self.extras
            .at(if self.is_qwen { [qwen, ""] } else { usual })
    }

    fn projection(&self) -> Loader<'a> {
        self.extra("fc", ["eh_proj"; 2]).weight()
    }
}

impl<'a> Parts<'a> {
    /// As [`Parts::model`], with the checkpoint's first MTP layer if it has one. For that, `layer`
    /// is called once more, with the index after the last.
    pub(in crate::model) fn model_with_mtp(
        &self,
        mut layer: impl FnMut(usize, &Loader) -> Result<Vec<Block>>,
    ) -> Result<Model> {
        let layers = self.layers()?;
        let mut model = self.model(&Names::USUAL, layers, &mut layer)?;
        if let Some(places) = self.mtp_places(layers) {
            // The model itself needs none of it.
            model.mtp = layer(layers, &places.layer)
                .and_then(|blocks| self.mtp(&model, &places, blocks))
                .inspect_err(|cause| tracing::warn!("the MTP layer is left out: {cause}"))
                .ok();
        }
        Ok(model)
    }

    fn mtp_places(&self, index: usize) -> Option<Places<'a>> {
        let (body, _) = self.body_and_head(&Names::USUAL);
        let appended = body.at(["layers", "blk"]).index(index);
        let usual = Places {
            extras: appended.at(["", "nextn"]),
            layer: appended,
            is_qwen: false,
        };
        let apart = ["mtp", "model.mtp"].map(|name| Places {
            layer: self.root.at([name; 2]).at(["layers"; 2]).index(0),
            extras: self.root.at([name; 2]),
            is_qwen: true,
        });
        let mut all = apart.into_iter().chain([usual]);
        all.find(|places| places.projection().exists())
    }

    fn mtp(&self, main: &Model, places: &Places, blocks: Vec<Block>) -> Result<DraftModel> {
        let (hidden, table_shape) = (self.hidden, [main.vocabulary(), self.hidden]);
        let mtp_input = MtpInput {
            embedding_norm: self
                .norm(places.extra("pre_fc_norm_embedding", ["enorm"; 2]), hidden)?,
            hidden_norm: self.norm(places.extra("pre_fc_norm_hidden", ["hnorm"; 2]), hidden)?,
            projection: places.projection().packed(&[hidden, 2 * hidden])?,
        };
        let mut model = Model {
            blocks: vec![blocks],
            ..main.clone()
        };
        let norm = places.extra("norm", ["shared_head.norm", "shared_head_norm"]);
        if norm.weight().exists() {
            model.final_norm = self.norm(norm, hidden)?;
        }
        let embedding = places.extras.at(["embed_tokens"; 2]).weight();
        if embedding.exists() {
            model.embedding = embedding.embedding(&table_shape)?;
        }
        let head = places.extras.at(["shared_head.head", "shared_head_head"]);
        if head.weight().exists() {
            model.head = head.weight().packed(&table_shape)?;
        }
        Ok(DraftModel {
            model: model.into(),
            mtp_input: Some(mtp_input),
        })
    }
}
