//! Finds a model on disk, or fetches it from the Hugging Face hub into the standard cache.
//!
//! Everything here blocks.

mod cache;
mod client;
mod download;
mod error;
mod listing;
mod name;
mod selection;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use cache::{Repository, Snapshot};
use client::Client;
pub(crate) use error::HubError;
use name::ModelName;
use selection::Request;
use settings::Settings;

type Result<T, E = HubError> = std::result::Result<T, E>;

/// Told a file's name, how many of its bytes are here, and how many it has.
type Progress<'a> = &'a (dyn Fn(&str, u64, u64) + Sync);

/// The checkpoint folder or the first GGUF file of `model`, which is a path, `owner/repo` or
/// `owner/repo:Q4_K_M`. With `config_only`, a checkpoint folder may hold only its config.json.
///
/// A model that is all in the cache is used as it is, without asking the hub for a newer one.
pub(crate) fn resolve(model: &str, config_only: bool, progress: Progress) -> Result<PathBuf> {
    if Path::new(model).exists() {
        return Ok(model.into());
    }
    let name = ModelName::parse(model)?;
    let settings = Settings::from_variables(|name| std::env::var_os(name), std::env::home_dir())?;
    fetch(
        &Request {
            name: &name,
            config_only,
        },
        &settings,
        progress,
    )
}

fn fetch(request: &Request, settings: &Settings, progress: Progress) -> Result<PathBuf> {
    let repo = &request.name.repo;
    let repository = Repository::new(&settings.cache, repo);
    if let Some(path) = repository
        .current()
        .and_then(|snapshot| cached(request, &snapshot))
    {
        return Ok(path);
    }
    if settings.offline {
        let model = request.name.to_string();
        return Err(HubError::Offline {
            model,
            cache: settings.cache.clone(),
        });
    }

    let client = Client::new(settings, repo);
    let commit = client.latest_commit()?;
    let listing = client.listing(&commit)?;
    let snapshot = repository.snapshot(&commit);
    snapshot.record(&listing)?;
    let names: Vec<&str> = listing.files.keys().map(String::as_str).collect();
    let chosen = request.gather(&names, &snapshot.folder(), |name| {
        let missing = || HubError::unusable(repo, format!("it needs {name}, but has no such file"));
        let file = listing.files.get(name).ok_or_else(missing)?;
        download::download(&client, &snapshot, name, file, progress)
    })?;
    // Last, so that an interrupted update leaves the older snapshot in use.
    snapshot.make_current()?;
    Ok(chosen)
}

/// The model's path, if the snapshot has every file that it needs.
fn cached(request: &Request, snapshot: &Snapshot) -> Option<PathBuf> {
    let listing = snapshot.listing();
    let names = match &listing {
        Some(listing) => listing.files.keys().cloned().collect(),
        // Older clients keep no listing. What is there may then be all, if a tokenizer is among it.
        None => [
            snapshot.names(),
            selection::TOKENIZER.map(String::from).to_vec(),
        ]
        .concat(),
    };
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let check = |name: &str| {
        let size = listing
            .as_ref()
            .and_then(|listing| listing.files.get(name))
            .map(|f| f.size);
        let missing = || HubError::unusable(&request.name.repo, format!("{name} is not cached"));
        snapshot.holds(name, size).then_some(()).ok_or_else(missing)
    };
    request.gather(&names, &snapshot.folder(), check).ok()
}
