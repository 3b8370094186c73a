//! Filling in the middle: the prompt that asks a code model for the text between two others.

use partita::{Prompt, Tokenizer};

use crate::server::error::{ApiError, Result};

/// The tokens that a family puts before the prefix, before the suffix and before its answer.
pub(super) struct FillIn {
    prefix: &'static str,
    suffix: &'static str,
    middle: &'static str,
}

const FAMILIES: [FillIn; 5] = [
    // Qwen and Granite 4
    FillIn::new("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    // StarCoder and Granite 3
    FillIn::new("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    FillIn::new("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    // DeepSeek
    FillIn::new("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    // GLM
    FillIn::new("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
];

/// A model that has filled the gap goes on to the next file of its training text.
const ENDINGS: [&str; 5] = [
    "<|endoftext|>",
    "<|file_sep|>",
    "<|repo_name|>",
    "<|fim_pad|>",
    "<fim_pad>",
];

impl FillIn {
    const fn new(prefix: &'static str, suffix: &'static str, middle: &'static str) -> Self {
        Self {
            prefix,
            suffix,
            middle,
        }
    }

    pub(super) fn of(tokenizer: &Tokenizer) -> Result<&'static Self> {
        let is_token = |tag: &&str| tokenizer.token_id(tag).is_some();
        let family = FAMILIES
            .iter()
            .find(|family| family.tags().iter().all(is_token));
        let problem = "this model has no tokens for filling in the middle";
        family.ok_or_else(|| ApiError::unsupported("suffix", problem))
    }

    fn tags(&self) -> [&'static str; 3] {
        [self.prefix, self.suffix, self.middle]
    }

    pub(super) fn prompt(&self, before: Prompt, after: &str) -> Result<Prompt> {
        let Prompt::Text(before) = before else {
            return Err(ApiError::invalid(
                "suffix",
                "it needs a prompt that is text",
            ));
        };
        Ok([self.prefix, &before, self.suffix, after, self.middle]
            .concat()
            .into())
    }

    pub(super) fn stop_tokens(&self, tokenizer: &Tokenizer) -> impl Iterator<Item = u32> {
        let tags = self.tags().into_iter().chain(ENDINGS);
        tags.filter_map(|tag| tokenizer.token_id(tag))
    }
}
