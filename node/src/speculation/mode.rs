//! The sources of drafts, as users name them.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// Where the tokens come from that are guessed, and then checked several in one step. No choice
/// changes what the model answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculate {
    /// For each step, whichever of the others is expected to be fastest.
    #[default]
    Auto,
    /// One token a step.
    Off,
    /// Text that occurred earlier in the prompt or the answer.
    Ngram,
    /// The model's own layer for multi-token prediction.
    Mtp,
    /// The smaller model that [`Builder::draft_model`](crate::Builder::draft_model) names.
    Draft,
}

impl FromStr for Speculate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Auto, Self::Off, Self::Ngram, Self::Mtp, Self::Draft]
            .into_iter()
            .find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| {
                Error::Settings(format!(
                    "`{text}` is not a source of drafts: use auto, off, ngram, mtp or draft"
                ))
            })
    }
}

impl fmt::Display for Speculate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Off => "off",
            Self::Ngram => "ngram",
            Self::Mtp => "mtp",
            Self::Draft => "draft",
        })
    }
}
