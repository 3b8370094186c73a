//! The ways to divide a model among ranks, as users name them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How the layers of a pipeline stage are divided among its ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Split {
    /// Whichever of the others, or mixture of them, is predicted to be fastest.
    #[default]
    Auto,
    /// Each rank runs a range of whole layers. A token costs one hop a stage, so any link will do.
    Layers,
    /// One rank runs attention, and all hold experts. A token costs a round trip a layer.
    Experts,
    /// All ranks hold attention heads and experts. On fast links, this speeds up a single answer.
    Tensor,
}

impl FromStr for Split {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Auto, Self::Layers, Self::Experts, Self::Tensor]
            .into_iter()
            .find(|split| split.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| {
                Error::Settings(format!(
                    "`{text}` is not a split: use auto, layers, experts or tensor"
                ))
            })
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Layers => "layers",
            Self::Experts => "experts",
            Self::Tensor => "tensor",
        })
    }
}

/// One stage of the pipeline: a range of layers, and the ranks that run it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StageInfo {
    /// The index of its first layer.
    pub first_layer: usize,
    /// The number of its layers.
    pub layers: usize,
    /// How they are divided among its ranks. Never [`Split::Auto`].
    pub split: Split,
    /// The names of the ranks that hold its heads or experts.
    pub ranks: Vec<String>,
}
