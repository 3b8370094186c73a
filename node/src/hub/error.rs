//! Why a model could not be found or fetched.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

/// Why a model could not be found or fetched. Each message names the cause and what to do.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HubError {
    #[error(
        "there is no file or folder {0:?}. A model is a checkpoint folder, a .gguf file, \
         or a Hugging Face name such as owner/repo or owner/repo:Q4_K_M"
    )]
    NoSuchPath(String),
    #[error("there is no file or folder {0:?}. For the Hugging Face model, write hf://{0}")]
    NoSuchPathInFolder(String),
    #[error("there is no home folder for the model cache: set HF_HOME")]
    NoHome,
    #[error(
        "{model} is not all in {}, and HF_HUB_OFFLINE is set: unset it to download the model",
        cache.display()
    )]
    Offline { model: String, cache: PathBuf },
    #[error(
        "{endpoint} will not give {repo} (HTTP {status}). Check the name; if the model is gated \
         or private, ask for access on its page and set HF_TOKEN to a valid token"
    )]
    Refused {
        endpoint: String,
        repo: String,
        status: u16,
    },
    #[error(
        "cannot download {url}: {problem}. Check the network and HF_ENDPOINT, then run again: \
         what has arrived is kept"
    )]
    Network {
        url: String,
        problem: String,
        /// How long to wait at least before the next try, or `None` if no try would help.
        retry_after: Option<Duration>,
    },
    #[error(
        "{file} arrived damaged ({problem}) and was discarded: run again to download it afresh"
    )]
    Damaged { file: String, problem: &'static str },
    #[error("cannot use {repo}: {problem}")]
    Unusable { repo: String, problem: String },
    #[error(
        "cannot use {} in the model cache: {cause}. Make room, or set HF_HOME to another folder",
        path.display()
    )]
    Cache { path: PathBuf, cause: io::Error },
    #[error("{variable} is not the address of a proxy, such as http://proxy:3128: {problem}")]
    Proxy {
        variable: &'static str,
        problem: String,
    },
    #[error("{0}. No weights were downloaded")]
    Model(partita_engine::Error),
}

impl HubError {
    pub(super) fn unusable(repo: &str, problem: impl Into<String>) -> Self {
        Self::Unusable {
            repo: repo.into(),
            problem: problem.into(),
        }
    }

    /// A fault of the connection, which may well be gone at the next try.
    pub(super) fn interrupted(url: &str, problem: impl ToString) -> Self {
        Self::Network {
            url: url.into(),
            problem: problem.to_string(),
            retry_after: Some(Duration::ZERO),
        }
    }

    /// An answer that would be the same at the next try.
    pub(super) fn bad_answer(url: &str, problem: impl ToString) -> Self {
        Self::Network {
            url: url.into(),
            problem: problem.to_string(),
            retry_after: None,
        }
    }

    pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Cache {
            path: path.into(),
            cause,
        }
    }
}
