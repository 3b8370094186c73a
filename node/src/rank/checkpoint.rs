//! A rank's own copy of the model, from which it reads its shards instead of being sent them.

use std::{
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use partita_engine::{Matrix, Model, OpenOptions, Part, ShardWeights, Workload};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result, hub,
    protocol::{ModelSource, Origin, ShardKey, Weights},
};

/// Where a rank looks for its own copy of the model. What it reads there is used only if it has
/// the hash that the coordinator gives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CheckpointChoice {
    /// In its Hugging Face cache, and at the coordinator's path, as on a shared disk.
    #[default]
    Auto,
    /// In this checkpoint folder or `.gguf` file.
    At(PathBuf),
    /// Nowhere, as when a shared disk is slower than the link.
    Off,
}

impl From<&str> for CheckpointChoice {
    /// `auto`, `off`, or else a path.
    fn from(text: &str) -> Self {
        match text.trim().to_lowercase().as_str() {
            "auto" => Self::Auto,
            "off" => Self::Off,
            _ => Self::At(text.into()),
        }
    }
}

impl CheckpointChoice {
    /// What may be a copy of the coordinator's model. Blocks.
    pub(crate) fn find(&self, source: &ModelSource) -> Option<Checkpoint> {
        let path = match self {
            Self::Off => return None,
            Self::At(path) => path.clone(),
            Self::Auto => (source.name.as_deref().and_then(hub::downloaded))
                .or_else(|| source.path.exists().then(|| source.path.clone()))?,
        };
        let options = OpenOptions {
            quantize: source.quantize,
            ..OpenOptions::default()
        };
        Some(Checkpoint {
            path,
            options,
            workload: OnceLock::new(),
            is_unusable: false.into(),
        })
    }
}

pub(crate) struct Checkpoint {
    path: PathBuf,
    options: OpenOptions,
    /// Opened when it is first needed.
    workload: OnceLock<Result<Workload>>,
    is_unusable: AtomicBool,
}

impl Checkpoint {
    /// The matrices at `origin`, if they have these `lengths` and the hash `key`. After the first
    /// that do not, the checkpoint is left alone. Blocks.
    pub(super) fn read(
        &self,
        origin: &Origin,
        key: &ShardKey,
        lengths: &[usize],
    ) -> Option<Vec<Bytes>> {
        if self.is_unusable.load(Relaxed) {
            return None;
        }
        let read = self.read_checked(origin, key, lengths);
        if let Err(cause) = &read
            && !self.is_unusable.swap(true, Relaxed)
        {
            let path = self.path.display();
            tracing::warn!("{path} is not used, so weights are sent instead: {cause}");
        }
        read.ok()
    }

    fn read_checked(
        &self,
        origin: &Origin,
        key: &ShardKey,
        lengths: &[usize],
    ) -> Result<Vec<Bytes>> {
        let matrices = self.weights(origin)?.matrices()?;
        if !matrices
            .iter()
            .map(Matrix::bytes)
            .eq(lengths.iter().copied())
        {
            return Err(differs());
        }
        let (mut hasher, mut parts) = (blake3::Hasher::new(), Vec::new());
        for matrix in matrices {
            hasher.update(parts.push_mut(matrix.read()?));
        }
        if hasher.finalize() == *key {
            Ok(parts)
        } else {
            Err(differs())
        }
    }

    fn weights(&self, origin: &Origin) -> Result<Weights> {
        let workload = self.workload.get_or_init(|| self.open());
        let workload = workload.as_ref().map_err(Error::clone)?;
        let model = workload.model().ok_or_else(differs)?;
        let shard: ShardWeights = match origin {
            Origin::Backbone {
                layer,
                head_shares,
                member,
            } => {
                let layer = model.backbone(*layer, head_shares, *member)?;
                return Ok(Weights::Backbone(layer));
            }
            Origin::Experts { unit, slices } => {
                workload.weights(*unit, &Part::Pieces(slices.clone()))?
            }
            Origin::Head(tokens) if tokens.is_empty() || tokens.end > model.vocabulary() => {
                return Err(differs());
            }
            Origin::Head(tokens) => {
                workload.weights(workload.units() - 1, &Part::Tokens(tokens.clone()))?
            }
        };
        Ok(Weights::Shard(shard))
    }

    fn open(&self) -> Result<Workload> {
        let model = Model::open(&self.path, &self.options)?;
        tracing::info!("reading weights from {}", self.path.display());
        Ok(Workload::of_model(Arc::new(model)))
    }
}

fn differs() -> Error {
    Error::Rank("its weights are not the coordinator's".into())
}
