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
#[derive(Clone, Default)]
pub(in crate::text) struct TemplateSources {
    pub(in crate::text) default: Option<String>,
    /// Used instead when a chat has tools.
    pub(in crate::text) tool_use: Option<String>,
}

impl TemplateSources {
    /// For a family whose checkpoints come without a template.
    pub(in crate::text) fn built_in(model_type: &str) -> Self {
        let source = (model_type == "deepseek_v4").then_some(include_str!("deepseek_v4.jinja"));
        Self {
            default: source.map(String::from),
            tool_use: None,
        }
    }
}

/// Compiled templates. A fault in one is kept until it is used, since raw prompts do not need it.
pub(in crate::text) struct Template {
    default: Compiled,
    tool_use: Option<Compiled>,
}

/// Why a rendering failed.
pub(in crate::text) enum Failure {
    /// The template may take the same chat in another shape.
    Shape(Error),
    Other(Error),
}

impl Failure {
    pub(in crate::text) fn into_error(self) -> Error {
        let (Self::Shape(error) | Self::Other(error)) = self;
        error
    }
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

    /// Refuses a template that cannot be read.
    pub(in crate::text) fn check(&self) -> Result<()> {
        readable(&self.default).map(drop)
    }

    pub(in crate::text) fn render(
        &self,
        variables: &Map<String, Value>,
    ) -> Result<String, Failure> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let compiled = self.tool_use.as_ref().filter(|_| has_tools);
        let environment = readable(compiled.unwrap_or(&self.default)).map_err(Failure::Other)?;
        let mut output = Bounded::default();
        environment
            .get_template(NAME)
            .and_then(|found| found.render_captured_to(variables, &mut output).map(drop))
            .map_err(|problem| failure(&problem))?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }
}

fn readable(compiled: &Compiled) -> Result<&Environment<'static>> {
    compiled.as_ref().map_err(|problem| {
        Error::Unsupported(format!(
            "the model's chat template cannot be read: {problem}"
        ))
    })
}

fn failure(problem: &minijinja::Error) -> Failure {
    let error = |what: String| Error::Input(format!("the model's chat template {what}"));
    match (problem.kind(), jinja::refusal(problem)) {
        (_, Some(reason)) => Failure::Shape(error(format!("refuses this chat: {reason}"))),
        (ErrorKind::OutOfFuel, _) => {
            Failure::Other(error(format!("takes over {FUEL} steps on this chat")))
        }
        (ErrorKind::WriteFailure, _) => Failure::Other(error(format!(
            "writes over {MAX_BYTES} bytes for this chat"
        ))),
        _ => Failure::Shape(error(format!("fails on this chat: {problem}"))),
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
