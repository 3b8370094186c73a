//! What is wrong with a cluster file, and where.

use std::{
    fmt,
    ops::Range,
    path::{Path, PathBuf},
};

/// A mistake in a cluster file. Its message names the file, the line and the fix.
#[derive(Clone, Debug)]
pub struct ClusterFileError {
    pub(super) path: PathBuf,
    pub(super) text: String,
    pub(super) mistake: Box<Mistake>,
}

#[derive(Clone, Debug)]
pub(super) struct Mistake {
    span: Option<Range<usize>>,
    problem: String,
    help: Option<String>,
}

impl Mistake {
    pub(super) fn new(span: impl Into<Option<Range<usize>>>, problem: impl Into<String>) -> Self {
        Self {
            span: span.into(),
            problem: problem.into(),
            help: None,
        }
    }

    pub(super) fn help(self, help: impl Into<String>) -> Self {
        Self {
            help: Some(help.into()),
            ..self
        }
    }
}

impl ClusterFileError {
    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the file holds, if it could be read.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The bytes of the [text](Self::text) that are at fault.
    pub fn span(&self) -> Option<Range<usize>> {
        self.mistake.span.clone()
    }

    /// What is wrong.
    pub fn problem(&self) -> &str {
        &self.mistake.problem
    }

    /// What to do, unless the problem says so.
    pub fn help(&self) -> Option<&str> {
        self.mistake.help.as_deref()
    }
}

impl fmt::Display for ClusterFileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        if let Some(before) = self.span().and_then(|span| self.text.get(..span.start)) {
            write!(f, ":{}", before.matches('\n').count() + 1)?;
        }
        write!(f, ": {}", self.problem())?;
        self.help().map_or(Ok(()), |help| write!(f, "; {help}"))
    }
}

impl std::error::Error for ClusterFileError {}

impl From<ClusterFileError> for crate::Error {
    fn from(error: ClusterFileError) -> Self {
        Self::Settings(error.to_string())
    }
}
