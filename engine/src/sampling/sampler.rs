//! The sampler of one sequence.

use std::collections::BTreeMap;

use super::{Sampling, draw::Lottery, logits::Peak, options::check_token, top_tokens};
use crate::{Error, Result, error::expect_size};

/// Chooses the tokens of one sequence, and remembers them for the penalties.
#[derive(Clone, Debug)]
pub struct Sampler {
    options: Sampling,
    vocabulary: usize,
    /// How often each token has been generated; 0 for those that are only in the prompt.
    seen: BTreeMap<u32, u32>,
    lottery: Lottery,
}

impl Sampler {
    /// A sampler for what follows `prompt`, in a model that gives `vocabulary` logits.
    pub fn new(options: &Sampling, prompt: &[u32], vocabulary: usize) -> Result<Self> {
        options.check(vocabulary)?;
        prompt
            .iter()
            .try_for_each(|&token| check_token("the prompt", token, vocabulary))?;
        let penalised = if options.repetition_penalty == 1.0 {
            &[]
        } else {
            prompt
        };
        Ok(Self {
            options: options.clone(),
            vocabulary,
            seen: penalised.iter().map(|&token| (token, 0)).collect(),
            lottery: Lottery::new(options.seed),
        })
    }

    /// Chooses the next token, never one whose logit is negative infinity.
    ///
    /// The bias and the penalties are applied to `logits` in place. Nothing else changes them.
    pub fn sample(&mut self, logits: &mut [f32]) -> Result<u32> {
        expect_size("the number of logits", logits.len(), self.vocabulary)?;
        self.adjust(logits);
        let peak = Peak::of(logits);
        if peak.saw_nan || peak.logit == f32::INFINITY {
            return Err(Error::Input(
                "the model's logits hold NaN or infinity: its weights may be damaged".into(),
            ));
        }
        if peak.logit == f32::NEG_INFINITY {
            return Err(Error::Input(
                "every token is banned, so none can come next".into(),
            ));
        }

        let options = &self.options;
        let token = if options.temperature == 0.0 {
            peak.token
        } else if (1..logits.len()).contains(&options.top_k) {
            let tokens = top_tokens(logits, options.top_k);
            let kept: Vec<f32> = tokens.iter().map(|&token| logits[token as usize]).collect();
            tokens[self.lottery.draw(&kept, peak.logit, options)]
        } else {
            self.lottery.draw(logits, peak.logit, options) as u32
        };
        let Sampling {
            frequency_penalty,
            presence_penalty,
            repetition_penalty,
            ..
        } = *options;
        if (frequency_penalty, presence_penalty, repetition_penalty) != (0.0, 0.0, 1.0) {
            *self.seen.entry(token).or_default() += 1;
        }
        Ok(token)
    }

    fn adjust(&self, logits: &mut [f32]) {
        let options = &self.options;
        for &(token, bias) in &options.logit_bias {
            logits[token as usize] += bias;
        }
        for (&token, &count) in &self.seen {
            let logit = &mut logits[token as usize];
            if *logit > 0.0 {
                *logit /= options.repetition_penalty;
            } else {
                *logit *= options.repetition_penalty;
            }
            if count > 0 {
                *logit -= options.frequency_penalty * count as f32 + options.presence_penalty;
            }
        }
    }
}
