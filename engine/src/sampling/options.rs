//! What a request asks of the sampler.

use crate::{Error, Result};

/// How to choose each token. The default draws from the model's own distribution.
///
/// The bias applies first, then the penalties, the temperature, `top_k`, `top_p` and `min_p`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps only this many of the likeliest tokens. 0 is off.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this. 1 is off.
    pub top_p: f32,
    /// Keeps the tokens that are at least this fraction as likely as the likeliest. 0 is off.
    pub min_p: f32,
    /// The same seed and logits give the same tokens on every platform.
    pub seed: u64,
    /// Taken from a token's logit for each time that it has been generated. 0 is off.
    pub frequency_penalty: f32,
    /// Taken from a token's logit once it has been generated. 0 is off.
    pub presence_penalty: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens that are in the
    /// prompt or have been generated. 1 is off.
    pub repetition_penalty: f32,
    /// Added to the logits of these tokens. Negative infinity bans a token.
    pub logit_bias: Vec<(u32, f32)>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
        }
    }
}

impl Sampling {
    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self {
            temperature: 0.0,
            ..Self::default()
        }
    }

    pub(super) fn check(&self, vocabulary: usize) -> Result<()> {
        let limits = [
            ("temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            (
                "frequency_penalty",
                self.frequency_penalty,
                -2.0..=2.0,
                "from -2 to 2",
            ),
            (
                "presence_penalty",
                self.presence_penalty,
                -2.0..=2.0,
                "from -2 to 2",
            ),
            (
                "repetition_penalty",
                self.repetition_penalty,
                0.01..=100.0,
                "from 0.01 to 100",
            ),
        ];
        for (name, value, range, allowed) in limits {
            if !range.contains(&value) {
                return Err(Error::Input(format!(
                    "{name} is {value}, but must be {allowed}"
                )));
            }
        }
        for &(token, bias) in &self.logit_bias {
            check_token("logit_bias", token, vocabulary)?;
            if bias.is_nan() || bias == f32::INFINITY {
                return Err(Error::Input(format!(
                    "logit_bias for token {token} is {bias}, but must be a finite number"
                )));
            }
        }
        Ok(())
    }
}

pub(super) fn check_token(place: &str, token: u32, vocabulary: usize) -> Result<()> {
    if (token as usize) < vocabulary {
        return Ok(());
    }
    Err(Error::Input(format!(
        "{place} has token {token}, but ids must be below {vocabulary}"
    )))
}
