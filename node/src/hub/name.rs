//! Telling the name of a model from a mistyped path.

use std::{fmt, path::Path};

use super::{HubError, Result};

/// Ways to say that a name is the hub's, whatever folders there are.
const PREFIXES: [&str; 4] = [
    "hf://",
    "https://huggingface.co/",
    "https://hf.co/",
    "hf.co/",
];

/// `owner/repo`, or `owner/repo:quantisation`.
#[derive(Debug, PartialEq)]
pub(super) struct ModelName {
    pub(super) repo: String,
    pub(super) quantisation: Option<String>,
}

impl ModelName {
    /// Reads `text`, which is known not to be an existing path.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let prefixed = PREFIXES
            .iter()
            .find_map(|prefix| text.trim().strip_prefix(prefix));
        let name = prefixed.map_or(text.trim(), |name| name.trim_end_matches('/'));
        let (repo, quantisation) = match name.split_once(':') {
            Some((repo, quantisation)) => (repo, Some(quantisation)),
            None => (name, None),
        };
        let is_file = [".gguf", ".safetensors", ".json"]
            .iter()
            .any(|end| repo.ends_with(end));
        match repo.split_once('/') {
            Some((owner, model)) if is_word(owner) && is_word(model) => {
                if prefixed.is_none() && is_file {
                    return Err(HubError::NoSuchPath(text.into()));
                }
                if prefixed.is_none() && quantisation.is_none() && Path::new(owner).is_dir() {
                    return Err(HubError::NoSuchPathInFolder(name.into()));
                }
                Ok(Self {
                    repo: repo.into(),
                    quantisation: quantisation.map(str::to_owned),
                })
            }
            _ => Err(HubError::NoSuchPath(text.into())),
        }
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.quantisation {
            Some(quantisation) => write!(formatter, "{}:{quantisation}", self.repo),
            None => formatter.write_str(&self.repo),
        }
    }
}

/// The hub's rule for each half of a name. The cache joins the halves with `--`.
fn is_word(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !text.starts_with(['.', '-'])
        && !text.contains("--")
}
