//! `partita run`

use std::time::Duration;

use clap::Args;
use futures::StreamExt;
use miette::{IntoDiagnostic, Result};
use partita::{Answer, Chat, Coordinator, Message, Prompt};
use serde_json::{Value, json};

use super::{
    explain::Explain,
    load::{Load, with_coordinator},
    output,
    sampling::SamplingFlags,
};

#[derive(Args)]
pub(super) struct Run {
    /// What to ask
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The system message
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "raw"
    )]
    system: Option<String>,
    /// Continue the prompt as it stands, without the chat template
    #[arg(long)]
    raw: bool,
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    explain: Explain,
    #[command(flatten)]
    load: Load,
}

impl Run {
    pub(super) async fn execute(self) -> Result<()> {
        self.explain.check()?;
        with_coordinator(self.load.builder()?, async |coordinator| {
            self.explain.begin(coordinator).await?;
            let request = self.sampling.request(coordinator, self.prompt());
            let answer = coordinator.generate(request).await.into_diagnostic()?;
            let object = match self.json {
                true => Some(describe(coordinator, answer).await?),
                false => stream(answer).await.map(|_| None)?,
            };
            self.explain.finish(coordinator, object).await
        })
        .await
    }

    fn prompt(&self) -> Prompt {
        if self.raw {
            return self.prompt.clone().into();
        }
        let system = self.system.iter().map(Message::system);
        Chat::new(system.chain([Message::user(&self.prompt)])).into()
    }
}

/// Prints an answer as it comes, and returns its text.
pub(super) async fn stream(mut answer: Answer) -> Result<String> {
    let mut text = String::new();
    while let Some(delta) = answer.next().await {
        let delta = delta
            .into_diagnostic()
            .inspect_err(|_| drop(output::line("")))?;
        output::text(&delta.text)?;
        text.push_str(&delta.text);
    }
    output::line("").map(|()| text)
}

async fn describe(coordinator: &Coordinator, answer: Answer) -> Result<Value> {
    let prompt_ids = answer.prompt_ids().to_vec();
    let completion = answer.complete().await.into_diagnostic()?;
    let finish = completion.finish;
    let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64().max(1e-9);
    Ok(json!({
        "text": completion.text,
        "prompt_ids": prompt_ids,
        "token_ids": completion.tokens.iter().map(|token| token.id).collect::<Vec<_>>(),
        "finish_reason": finish.reason,
        "prefill_tokens_per_second": rate(finish.prompt_tokens, finish.prefill_time),
        "decode_tokens_per_second": rate(finish.generated_tokens - 1, finish.decode_time),
        "ranks": output::ranks(coordinator),
    }))
}
