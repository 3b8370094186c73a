//! Showing an answer in a terminal, for `run` and `chat`.

use std::{
    io::{IsTerminal, Write, stderr},
    time::Duration,
};

use futures::StreamExt;
use miette::{IntoDiagnostic, Result, miette};
use partita::{Answer, Chat, Coordinator, Finish, Prompt};

use super::{output, sampling::SamplingFlags};
use crate::styles::{Event, Parser, Style};

/// An answer that is being generated.
pub(super) struct Reply {
    answer: Answer,
    /// `None` for a raw prompt.
    parser: Option<Parser>,
}

/// An answer that has ended.
pub(super) struct Said {
    pub text: String,
    pub reasoning: String,
    pub prompt_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    pub finish: Finish,
}

impl Reply {
    pub(super) async fn to_text(
        coordinator: &Coordinator,
        sampling: &SamplingFlags,
        text: &str,
    ) -> partita::Result<Self> {
        let request = sampling.request(coordinator, text);
        let answer = coordinator.generate(request).await?;
        Ok(Self {
            answer,
            parser: None,
        })
    }

    pub(super) async fn to_chat(
        coordinator: &Coordinator,
        sampling: &SamplingFlags,
        style: &Style,
        mut chat: Chat,
    ) -> partita::Result<Self> {
        let turn = style.prepare(&mut chat).map_err(partita::Error::Request)?;
        let mut request = sampling.request(coordinator, Prompt::Chat(chat));
        request.keep_special_tokens = true;
        let answer = coordinator.generate(request).await?;
        let parser = Some(turn.after(answer.prompt_ids()).parser());
        Ok(Self { answer, parser })
    }

    /// Prints the text to standard output as it comes, and the reasoning to standard error.
    pub(super) async fn show(self) -> Result<Said> {
        let mut is_reasoning = false;
        let said = self.read(|event| match event {
            Event::Reasoning(text) => {
                is_reasoning = true;
                aside(text);
                Ok(())
            }
            Event::Text(text) => {
                if std::mem::take(&mut is_reasoning) {
                    aside("\n\n");
                }
                output::text(text)
            }
            Event::Call { .. } | Event::Arguments(_) => Ok(()),
        });
        let said = said.await.inspect_err(|_| drop(output::line("")))?;
        output::line("")?;
        if stderr().is_terminal() {
            aside(&said.speed());
        }
        Ok(said)
    }

    pub(super) async fn read(mut self, mut show: impl FnMut(&Event) -> Result<()>) -> Result<Said> {
        let (mut text, mut reasoning, mut token_ids) = (String::new(), String::new(), Vec::new());
        while let Some(delta) = self.answer.next().await {
            let delta = delta.into_diagnostic()?;
            token_ids.push(delta.token.id);
            let events = match &mut self.parser {
                Some(parser) => parser.push(&delta),
                None => vec![Event::Text(delta.text)],
            };
            for event in events {
                show(&event)?;
                match event {
                    Event::Reasoning(more) => reasoning += &more,
                    Event::Text(more) => text += &more,
                    Event::Call { .. } | Event::Arguments(_) => {}
                }
            }
            if let Some(finish) = delta.finish {
                return Ok(Said {
                    text,
                    reasoning,
                    prompt_ids: self.answer.prompt_ids().into(),
                    token_ids,
                    finish,
                });
            }
        }
        Err(miette!("the answer broke off"))
    }
}

impl Said {
    pub(super) fn prefill_rate(&self) -> f64 {
        let computed = self.finish.prompt_tokens - self.finish.cached_tokens;
        rate(computed, self.finish.prefill_time)
    }

    /// The first token comes from the prefill.
    pub(super) fn decode_rate(&self) -> f64 {
        rate(self.finish.generated_tokens - 1, self.finish.decode_time)
    }

    fn speed(&self) -> String {
        format!(
            "[{} tokens at {:.1} tokens/s; prompt of {} at {:.0} tokens/s]\n",
            self.finish.generated_tokens,
            self.decode_rate(),
            self.finish.prompt_tokens,
            self.prefill_rate(),
        )
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    tokens as f64 / time.as_secs_f64().max(1e-9)
}

/// Writes to standard error, dimmed on a terminal.
fn aside(text: &str) {
    let _ = write!(stderr(), "{}", console::style(text).dim().for_stderr());
}
