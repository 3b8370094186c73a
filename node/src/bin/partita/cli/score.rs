//! `partita score`

use std::path::PathBuf;

use clap::Args;
use miette::{IntoDiagnostic, Result, miette};
use partita::Prompt;
use serde_json::json;

use super::{
    load::{Load, with_coordinator},
    output,
};

#[derive(Args)]
pub(super) struct Score {
    #[command(flatten)]
    text: Text,
    /// Print every token's log-probability as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: Load,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Text {
    /// Token ids such as 5,9,2, which need no tokenizer
    #[arg(long, value_name = "IDS", allow_hyphen_values = true)]
    token_ids: Option<String>,
    /// A UTF-8 text file
    #[arg(long, value_name = "FILE")]
    text_file: Option<PathBuf>,
}

impl Text {
    fn read(&self) -> Result<Prompt> {
        if let Some(path) = &self.text_file {
            let text = std::fs::read_to_string(path)
                .map_err(|cause| miette!("cannot read {}: {cause}", path.display()))?;
            // How an editor marks the encoding and ends lines is not part of the text.
            return Ok(text
                .trim_start_matches('\u{feff}')
                .replace("\r\n", "\n")
                .into());
        }
        let ids = self
            .token_ids
            .as_deref()
            .unwrap_or_default()
            .trim()
            .trim_matches(['[', ']']);
        let words = ids
            .split([',', ' ', '\t', '\r', '\n'])
            .filter(|word| !word.is_empty());
        let id = |word: &str| {
            word.parse()
                .map_err(|_| miette!("`{word}` is not a token id"))
        };
        words.map(id).collect::<Result<_>>().map(Prompt::Tokens)
    }
}

impl Score {
    pub(super) async fn execute(self) -> Result<()> {
        let text = self.text.read()?;
        with_coordinator(
            self.load.builder()?.speculate(partita::Speculate::Off),
            async |coordinator| {
                let score = coordinator.score(text).await.into_diagnostic()?;
                match (self.json, score.perplexity()) {
                    (true, perplexity) => output::json(&json!({
                        "ids": score.ids,
                        "logprobs": score.logprobs,
                        "argmax": score.argmax,
                        "perplexity": perplexity,
                        "ranks": output::ranks(coordinator),
                    })),
                    (false, Some(perplexity)) => output::line(&format!(
                        "{} tokens, perplexity {perplexity:.3}",
                        score.ids.len()
                    )),
                    (false, None) => Err(miette!("a perplexity needs at least two tokens")),
                }
            },
        )
        .await
    }
}
