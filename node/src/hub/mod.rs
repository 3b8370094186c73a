//! Finds a model on disk, or fetches it from the Hugging Face hub into the standard cache.
//!
//! Everything here blocks.

mod cache;
mod client;
mod download;
mod error;
mod listing;
mod name;
mod proxy;
mod remote;
mod selection;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use cache::{Repository, Snapshot};
pub(crate) use error::HubError;
use name::ModelName;
use partita_engine::{Model, OpenOptions};
use remote::Remote;
use selection::Request;
use settings::Settings;

type Result<T, E = HubError> = std::result::Result<T, E>;

/// Told a file's name, how many of its bytes are here, and how many it has.
type Progress<'a> = &'a (dyn Fn(&str, u64, u64) + Sync);

/// The checkpoint folder or the first GGUF file of `model`, which is a path, `owner/repo` or
/// `owner/repo:Q4_K_M`. With `config_only`, a checkpoint folder may hold only its config.json.
///
/// A model that is all in the cache is used as it is, without asking the hub for a newer one.
/// Any other is refused before its weights are downloaded if Partita cannot run it.
pub(crate) fn resolve(model: &str, config_only: bool, progress: Progress) -> Result<PathBuf> {
    find(
        model,
        config_only,
        |path| path,
        |remote| fetch_supported(remote, progress),
    )
}

/// The model with its true shapes and formats but random weights, from its config.json or GGUF
/// headers alone: enough to plan with. `None` if it is on this machine, and can simply be opened.
pub(crate) fn outline(model: &str, options: &OpenOptions) -> Result<Option<Model>> {
    let outline = |remote: &Remote| remote.outline(options).map(Some);
    find(model, options.random_weights, |_| None, outline)
}

/// The path of a model of the hub, if all of it is in this machine's cache.
pub(crate) fn downloaded(model: &str) -> Option<PathBuf> {
    let name = &ModelName::parse(model).ok()?;
    let settings = Settings::from_variables(|name| std::env::var_os(name), std::env::home_dir());
    let repository = Repository::new(&settings.ok()?.cache, &name.repo);
    let config_only = false;
    cached(&Request { name, config_only }, &repository.current()?)
}

fn fetch_supported(remote: &Remote, progress: Progress) -> Result<PathBuf> {
    remote.outline(&OpenOptions::default())?;
    remote.fetch(progress)
}

/// Calls `here` if the model is on this machine, and `on_hub` otherwise.
fn find<T>(
    model: &str,
    config_only: bool,
    here: impl FnOnce(PathBuf) -> T,
    on_hub: impl FnOnce(&Remote) -> Result<T>,
) -> Result<T> {
    if Path::new(model).exists() {
        return Ok(here(model.into()));
    }
    let name = &ModelName::parse(model)?;
    let settings = Settings::from_variables(|name| std::env::var_os(name), std::env::home_dir())?;
    find_named(&Request { name, config_only }, &settings, here, on_hub)
}

fn find_named<T>(
    request: &Request,
    settings: &Settings,
    here: impl FnOnce(PathBuf) -> T,
    on_hub: impl FnOnce(&Remote) -> Result<T>,
) -> Result<T> {
    let repository = Repository::new(&settings.cache, &request.name.repo);
    match repository
        .current()
        .and_then(|snapshot| cached(request, &snapshot))
    {
        Some(path) => Ok(here(path)),
        None => on_hub(&Remote::list(request, settings, &repository)?),
    }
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
