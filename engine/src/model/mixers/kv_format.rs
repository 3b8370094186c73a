//! How a KV cache stores its numbers.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// How keys and values are stored. Latent attention always keeps its latents as f16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvFormat {
    /// 16-bit floats.
    #[default]
    F16,
    /// 8-bit integers with a scale for every 32 values, or on a GPU for every 16.
    Q8,
}

impl KvFormat {
    /// The size of one head's key or value in RAM.
    pub(super) fn head_bytes(self, size: usize) -> usize {
        match self {
            Self::F16 => 2 * size,
            Self::Q8 => size.div_ceil(32) * 34,
        }
    }

    /// The same on a GPU, where a head is padded to 16 values and its scales to 16 bytes.
    pub(super) fn gpu_head_bytes(self, size: usize) -> usize {
        let strips = size.div_ceil(16);
        16 * match self {
            Self::F16 => 2 * strips,
            Self::Q8 => strips + strips.div_ceil(8),
        }
    }
}

impl FromStr for KvFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "f16" => Ok(Self::F16),
            "q8" => Ok(Self::Q8),
            _ => Err(Error::Input(format!(
                "`{text}` is not a format of the KV cache: use f16 or q8"
            ))),
        }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F16 => "f16",
            Self::Q8 => "q8",
        })
    }
}
