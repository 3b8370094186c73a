//! `partita chat`

use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{Coordinator, Error, Message};

use super::{
    editor::Editor,
    load::{Load, with_coordinator},
    output,
    reply::Reply,
    sampling::SamplingFlags,
};
use crate::styles::Style;

const HELP: &str = "\
While chatting:
  /clear    Forget the conversation
  /help     Show this
  /exit     Leave, as Ctrl-D does
  Ctrl-C    Stop an answer, or clear the line
  Up, Down  Recall earlier lines; one that begins with a space is not kept";

#[derive(Args)]
#[command(after_help = HELP)]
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
        with_coordinator(self.load.long_running_builder()?, async |coordinator| {
            self.converse(coordinator).await
        })
        .await
    }

    async fn converse(&self, coordinator: &Coordinator) -> Result<()> {
        let style = Style::of(coordinator.tokenizer().into_diagnostic()?);
        let mut editor = Editor::new().into_diagnostic()?;
        let opening: Vec<_> = self.system.iter().map(Message::system).collect();
        let mut messages = opening.clone();
        // This blocks only the command's own thread; the cluster runs on another.
        while let Some(line) = editor.line().into_diagnostic()? {
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/help" => output::line(HELP)?,
                "/clear" => messages.clone_from(&opening),
                said => {
                    let turn = [&messages[..], &[Message::user(said)]].concat();
                    if let Some(reply) = self.reply(coordinator, &style, &turn).await? {
                        messages = [turn, vec![reply]].concat();
                    }
                }
            }
        }
        Ok(())
    }

    /// `None` if the turn is to be forgotten.
    async fn reply(
        &self,
        coordinator: &Coordinator,
        style: &Style,
        turn: &[Message],
    ) -> Result<Option<Message>> {
        let chat = partita::Chat::new(turn.to_vec());
        let reply = match Reply::to_chat(coordinator, &self.sampling, style, chat).await {
            Err(full @ Error::ContextExceeded { .. }) => {
                tracing::warn!("{full}, or start afresh with /clear");
                return Ok(None);
            }
            reply => reply.into_diagnostic()?,
        };
        let said = tokio::select! {
            said = reply.show() => said?,
            _ = tokio::signal::ctrl_c() => return output::line("").map(|()| None),
        };
        let mut message = Message::assistant(said.text);
        if !said.reasoning.is_empty() {
            (message.extra).insert("reasoning_content".into(), said.reasoning.into());
        }
        Ok(Some(message))
    }
}
