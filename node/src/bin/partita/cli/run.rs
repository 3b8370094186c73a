//! `partita run`

use std::io::{IsTerminal, read_to_string, stdin};

use clap::Args;
use miette::{IntoDiagnostic, Result, WrapErr, ensure};
use partita::{Chat, Coordinator, Message};
use serde_json::{Value, json};

use super::{
    explain::Explain,
    load::{Load, with_coordinator},
    output,
    reply::{Reply, Said},
    sampling::SamplingFlags,
};
use crate::styles::Style;

#[derive(Args)]
pub(super) struct Run {
    /// What to ask [default: standard input]
    #[arg(value_name = "PROMPT", conflicts_with = "prompt")]
    question: Option<String>,
    /// The same, even if it begins with a hyphen
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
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
        let prompt = self.prompt()?;
        with_coordinator(self.load.builder()?, async |coordinator| {
            self.explain.begin(coordinator).await?;
            let reply = self.ask(coordinator, &prompt).await.into_diagnostic()?;
            let object = match self.json {
                true => Some(describe(coordinator, &reply.read(|_| Ok(())).await?)),
                false => reply.show().await.map(|_| None)?,
            };
            self.explain.finish(coordinator, object).await
        })
        .await
    }

    fn prompt(&self) -> Result<String> {
        if let Some(given) = self.prompt.as_ref().or(self.question.as_ref()) {
            return Ok(given.clone());
        }
        let missing = "give a prompt: as an argument, with --prompt, or on standard input";
        ensure!(!stdin().is_terminal(), "{missing}");
        let piped = read_to_string(stdin()).into_diagnostic();
        let piped = piped.wrap_err("cannot read the prompt from standard input")?;
        let piped = piped.trim_start_matches('\u{feff}');
        ensure!(!piped.is_empty(), "{missing}");
        Ok(if self.raw { piped } else { piped.trim_end() }.into())
    }

    async fn ask(&self, coordinator: &Coordinator, prompt: &str) -> partita::Result<Reply> {
        if self.raw {
            return Reply::to_text(coordinator, &self.sampling, prompt).await;
        }
        let system = self.system.iter().map(Message::system);
        let chat = Chat::new(system.chain([Message::user(prompt)]));
        let style = Style::of(coordinator.tokenizer()?);
        Reply::to_chat(coordinator, &self.sampling, &style, chat).await
    }
}

fn describe(coordinator: &Coordinator, said: &Said) -> Value {
    json!({
        "text": said.text,
        "reasoning": said.reasoning,
        "prompt_ids": said.prompt_ids,
        "token_ids": said.token_ids,
        "finish_reason": said.finish.reason,
        "prefill_tokens_per_second": said.prefill_rate(),
        "decode_tokens_per_second": said.decode_rate(),
        "drafted_tokens": said.finish.drafted_tokens,
        "accepted_tokens": said.finish.accepted_tokens,
        "ranks": output::ranks(coordinator),
    })
}
