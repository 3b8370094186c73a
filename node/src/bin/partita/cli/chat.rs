//! `partita chat`

use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{Coordinator, Error, Message};
use rustyline::{Config, DefaultEditor, error::ReadlineError};

use super::{
    load::{Load, with_coordinator},
    output, run,
    sampling::SamplingFlags,
};

#[derive(Args)]
#[command(after_help = "Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.")]
pub(super) struct Chat {
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    load: Load,
}

impl Chat {
    pub(super) async fn execute(self) -> Result<()> {
        with_coordinator(self.load.builder()?, async |coordinator| {
            self.converse(coordinator).await
        })
        .await
    }

    async fn converse(&self, coordinator: &Coordinator) -> Result<()> {
        coordinator.tokenizer().into_diagnostic()?;
        let settings = Config::builder().auto_add_history(true).build();
        let mut editor = DefaultEditor::with_config(settings).into_diagnostic()?;
        let opening: Vec<_> = self.system.iter().map(Message::system).collect();
        let mut messages = opening.clone();
        loop {
            // This blocks only the command's own thread; the cluster runs on another.
            let line = match editor.readline("> ") {
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
                line => line.into_diagnostic()?,
            };
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/clear" => messages.clone_from(&opening),
                said => {
                    let turn = [&messages[..], &[Message::user(said)]].concat();
                    if let Some(reply) = self.reply(coordinator, &turn).await? {
                        messages = [turn, vec![Message::assistant(reply)]].concat();
                    }
                }
            }
        }
    }

    /// `None` if the turn is to be forgotten.
    async fn reply(&self, coordinator: &Coordinator, turn: &[Message]) -> Result<Option<String>> {
        let request = self
            .sampling
            .request(coordinator, partita::Chat::new(turn.to_vec()));
        let answer = match coordinator.generate(request).await {
            Err(full @ Error::ContextExceeded { .. }) => {
                tracing::warn!("{full}, or start afresh with /clear");
                return Ok(None);
            }
            answer => answer.into_diagnostic()?,
        };
        tokio::select! {
            reply = run::stream(answer) => reply.map(Some),
            _ = tokio::signal::ctrl_c() => output::line("").map(|()| None),
        }
    }
}
