//! Chat templates, run as transformers runs them.

mod jinja;
mod python;

use std::io;

use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Instructions that one rendering may take: a second or two. Some templates are quadratic in the
/// number of turns, and this leaves them thousands.
const FUEL: u64 = 50_000_000;

/// Several times the text of a million tokens. Indented JSON can be hundreds of times its input.
const MAX_BYTES: usize = 32 << 20;

/// The templates that a checkpoint comes with.
#[derive(Default)]
pub(in crate::text) struct TemplateSources {
    pub(in crate::text) default: Option<String>,
    /// Used instead when a chat has tools.
    pub(in crate::text) tool_use: Option<String>,
}

/// Compiled templates. A fault in one is kept until it is used, since raw prompts do not need it.
pub(in crate::text) struct Template {
    default: Compiled,
    tool_use: Option<Compiled>,
}

type Compiled = Result<Environment<'static>, minijinja::Error>;

const NAME: &str = "chat template";

impl Template {
    pub(in crate::text) fn new(sources: &TemplateSources) -> Option<Self> {
        let default = compile(sources.default.as_deref()?);
        Some(Self {
            default,
            tool_use: sources.tool_use.as_deref().map(compile),
        })
    }

    pub(in crate::text) fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let compiled = self
            .tool_use
            .as_ref()
            .filter(|_| has_tools)
            .unwrap_or(&self.default);
        let environment = compiled.as_ref().map_err(|problem| {
            Error::Unsupported(format!(
                "the model's chat template cannot be read: {problem}"
            ))
        })?;
        let mut output = Bounded::default();
        let rendered = environment
            .get_template(NAME)
            .and_then(|found| found.render_captured_to(variables, &mut output).map(drop));
        rendered.map_err(|problem| {
            Error::Input(match (problem.kind(), jinja::refusal(&problem)) {
                (_, Some(reason)) => {
                    format!("the model's chat template refuses this chat: {reason}")
                }
                (ErrorKind::OutOfFuel, _) => {
                    format!("the model's chat template takes over {FUEL} steps on this chat")
                }
                (ErrorKind::WriteFailure, _) => {
                    format!("the model's chat template writes over {MAX_BYTES} bytes for this chat")
                }
                _ => format!("the model's chat template fails on this chat: {problem}"),
            })
        })?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }
}

/// Takes up to [`MAX_BYTES`].
#[derive(Default)]
struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn compile(source: &str) -> Compiled {
    let mut environment = jinja::environment();
    environment.set_fuel(Some(FUEL));
    environment.add_template_owned(NAME, jinja::translate(source))?;
    Ok(environment)
}
