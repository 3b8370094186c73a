mod choosing;
mod faults;
mod names;
mod outlines;
mod server;

use std::{fs, time::Duration};

use server::{Server, sha256};
use tempfile::TempDir;

use super::*;

const INDEX: &str = "model.safetensors.index.json";

/// A server that has the repository `own/model`, and an empty cache.
struct Hub {
    server: Server,
    settings: Settings,
    _cache: TempDir,
}

fn content(name: &str) -> Vec<u8> {
    name.repeat(20).into()
}

impl Hub {
    fn with(names: &[&str]) -> Self {
        let (server, cache) = (Server::start(), tempfile::tempdir().unwrap());
        server
            .state()
            .files
            .extend(names.iter().map(|name| (name.to_string(), content(name))));
        let settings = Settings {
            endpoint: server.endpoint.clone(),
            cache: cache.path().into(),
            token: None,
            offline: false,
            proxy: Ok(None),
            timeout: Duration::from_secs(120),
        };
        Self {
            server,
            settings,
            _cache: cache,
        }
    }

    fn put(&self, name: &str, text: &str) {
        self.server.state().files.insert(name.into(), text.into());
    }

    fn fetch_with(&self, model: &str, config_only: bool, progress: Progress) -> Result<PathBuf> {
        let name = &ModelName::parse(model)?;
        let request = Request { name, config_only };
        find_named(
            &request,
            &self.settings,
            |path| path,
            |remote| remote.fetch(progress),
        )
    }

    fn fetch(&self, model: &str) -> Result<PathBuf> {
        self.fetch_with(model, false, &|_, _, _| {})
    }

    fn problem(&self, model: &str) -> String {
        self.fetch(model).unwrap_err().to_string()
    }

    /// The files that were asked for since the last call.
    fn downloads(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.server.state().requests);
        let files = requests
            .iter()
            .filter(|(path, _)| !path.starts_with("/api/"));
        files
            .map(|(path, _)| path.rsplit('/').next().unwrap().to_owned())
            .collect()
    }

    fn repository(&self) -> PathBuf {
        self.settings.cache.join("models--own--model")
    }

    fn blob(&self, weights: &str) -> PathBuf {
        self.repository()
            .join("blobs")
            .join(sha256(&content(weights)))
    }
}

#[test]
#[ignore = "downloads PARTITA_MODEL from the real hub into the real cache"]
fn a_published_model_is_fetched() {
    let model = std::env::var("PARTITA_MODEL").expect("set PARTITA_MODEL");
    let path = resolve(&model, false, &|_, _, _| {}).unwrap_or_else(|error| panic!("{error}"));
    assert!(
        path.is_file() || path.join("config.json").is_file(),
        "{path:?}"
    );
}
