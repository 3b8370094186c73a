//! A repository's newest commit on the hub.

use std::{
    cell::Cell,
    io::{self, Read},
    path::{Path, PathBuf},
};

use partita_engine::{Error, Model, OpenOptions, RemoteFiles};

use super::{
    HubError, Progress, Result, Settings,
    cache::{Repository, Snapshot},
    client::{Client, persist},
    download::{download, next_range},
    listing::{Listing, RemoteFile},
    selection::{CONFIG, Request},
};

pub(super) struct Remote<'a> {
    request: &'a Request<'a>,
    client: Client<'a>,
    listing: Listing,
    snapshot: Snapshot<'a>,
}

impl<'a> Remote<'a> {
    pub(super) fn list(
        request: &'a Request,
        settings: &'a Settings,
        repository: &'a Repository,
    ) -> Result<Self> {
        if settings.offline {
            return Err(HubError::Offline {
                model: request.name.to_string(),
                cache: settings.cache.clone(),
            });
        }
        let client = Client::new(settings, &request.name.repo)?;
        let commit = client.latest_commit()?;
        let listing = client.listing(&commit)?;
        let snapshot = repository.snapshot(&commit);
        snapshot.record(&listing)?;
        Ok(Self {
            request,
            client,
            listing,
            snapshot,
        })
    }

    /// The model with random weights, from its config.json or its GGUF headers alone.
    pub(super) fn outline(&self, options: &OpenOptions) -> Result<Model> {
        let mut options = options.clone();
        let Some(gguf) = self.request.gguf(&self.names())? else {
            self.download(CONFIG, &|_, _, _| {})?;
            options.random_weights = true;
            return Model::open(&self.snapshot.folder(), &options).map_err(HubError::Model);
        };
        let headers = Headers {
            remote: self,
            failure: Cell::new(None),
        };
        let attempt = || {
            Model::open_remote(gguf.first.as_ref(), &headers, &options).map_err(|error| match error
            {
                Error::Io { .. } => (headers.failure.take())
                    .unwrap_or_else(|| HubError::interrupted(gguf.first, error)),
                _ => HubError::Model(error),
            })
        };
        persist(attempt, || 0)
    }

    /// Downloads all that the model needs, and gives its path.
    pub(super) fn fetch(&self, progress: Progress) -> Result<PathBuf> {
        let download = |name: &str| self.download(name, progress);
        let path = self
            .request
            .gather(&self.names(), &self.snapshot.folder(), download)?;
        // Last, so that an interrupted update leaves the older snapshot in use.
        self.snapshot.make_current()?;
        Ok(path)
    }

    fn names(&self) -> Vec<&str> {
        self.listing.files.keys().map(String::as_str).collect()
    }

    fn file(&self, name: &str) -> Result<&RemoteFile> {
        self.listing.files.get(name).ok_or_else(|| {
            let problem = format!("it needs {name}, but has no such file");
            HubError::unusable(&self.request.name.repo, problem)
        })
    }

    fn download(&self, name: &str, progress: Progress) -> Result<()> {
        download(
            &self.client,
            &self.snapshot,
            name,
            self.file(name)?,
            progress,
        )
    }

    fn stream(&self, name: &str) -> Result<(u64, Box<dyn Read>)> {
        let size = self.file(name)?.size;
        let url = self.client.file_url(&self.snapshot.commit, name);
        let response = self.client.get(&url, Some(&next_range(0, size)))?;
        Ok((size, Box::new(response.into_body().into_reader())))
    }
}

/// Streams the start of each file. The connection closes when the header has been read.
struct Headers<'a, 'b> {
    remote: &'a Remote<'b>,
    /// Why the last file could not be opened, which says whether and when to try again.
    failure: Cell<Option<HubError>>,
}

impl RemoteFiles for Headers<'_, '_> {
    fn open(&self, path: &Path) -> io::Result<(u64, Box<dyn Read>)> {
        let name = path.to_string_lossy().replace('\\', "/");
        self.remote.stream(&name).map_err(|failure| {
            self.failure.set(Some(failure));
            io::ErrorKind::Other.into()
        })
    }
}
