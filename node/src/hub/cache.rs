//! The Hugging Face cache, laid out so that huggingface_hub and Partita can share it.
//!
//! ```text
//! .locks/models--owner--repo/HASH.lock    held while a blob is downloaded
//! models--owner--repo/
//!   refs/main                             the commit in use
//!   trees/COMMIT.json                     its list of files
//!   snapshots/COMMIT/NAME                 a link to a blob
//!   blobs/HASH                            a whole file, or HASH.incomplete on its way
//! ```

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    HubError, Result,
    listing::{Listing, is_hash},
};

pub(super) struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub(super) fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self {
            folder: cache.join(&name),
            locks: cache.join(".locks").join(name),
        }
    }

    pub(super) fn current(&self) -> Option<Snapshot<'_>> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        is_hash(commit.trim()).then(|| self.snapshot(commit.trim()))
    }

    pub(super) fn snapshot(&self, commit: &str) -> Snapshot<'_> {
        Snapshot {
            repository: self,
            commit: commit.into(),
        }
    }

    pub(super) fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub(super) fn lock(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }
}

/// The files of one commit.
pub(super) struct Snapshot<'a> {
    pub(super) repository: &'a Repository,
    pub(super) commit: String,
}

impl Snapshot<'_> {
    pub(super) fn folder(&self) -> PathBuf {
        self.repository.folder.join("snapshots").join(&self.commit)
    }

    fn tree(&self) -> PathBuf {
        self.repository
            .folder
            .join(format!("trees/{}.json", self.commit))
    }

    pub(super) fn listing(&self) -> Option<Listing> {
        Listing::from_json(&fs::read(self.tree()).ok()?)
    }

    /// Keeps the listing, and takes in every file that an earlier commit has already brought.
    pub(super) fn record(&self, listing: &Listing) -> Result<()> {
        replace(&self.tree(), |path| {
            fs::write(path, serde_json::to_vec_pretty(listing)?)
        })?;
        for (name, file) in &listing.files {
            if let Some(hash) = file.blob()
                && size_of(&self.repository.blob(hash)) == Some(file.size)
                && !self.holds(name, Some(file.size))
            {
                self.link(name, hash)?;
            }
        }
        Ok(())
    }

    pub(super) fn make_current(&self) -> Result<()> {
        replace(&self.repository.folder.join("refs/main"), |path| {
            fs::write(path, &self.commit)
        })
    }

    /// Whether the file is here, with this size if that is known.
    pub(super) fn holds(&self, name: &str, size: Option<u64>) -> bool {
        size_of(&self.folder().join(name)).is_some_and(|found| size.is_none_or(|s| s == found))
    }

    /// The files that are here, down to the one level of folders that models use.
    pub(super) fn names(&self) -> Vec<String> {
        let inside = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok())
        };
        let mut names = Vec::new();
        for name in inside(&self.folder()) {
            names.extend(inside(&self.folder().join(&name)).map(|inner| format!("{name}/{inner}")));
            names.push(name);
        }
        names
    }

    pub(super) fn link(&self, name: &str, hash: &str) -> Result<()> {
        let blob = self.repository.blob(hash);
        replace(&self.folder().join(name), |path| {
            #[cfg(unix)]
            {
                let up = "../".repeat(name.split('/').count() + 1);
                if std::os::unix::fs::symlink(format!("{up}blobs/{hash}"), path).is_ok() {
                    return Ok(());
                }
            }
            // Windows keeps symbolic links for administrators, and exFAT has no links at all.
            fs::hard_link(&blob, path).or_else(|_| fs::rename(&blob, path))
        })
    }
}

pub(super) fn size_of(path: &Path) -> Option<u64> {
    path.metadata()
        .ok()
        .filter(fs::Metadata::is_file)
        .map(|file| file.len())
}

/// Opens a file to read and write, and makes it and its folders if need be.
pub(super) fn open(path: &Path) -> Result<fs::File> {
    make_folder_for(path)?;
    let opened = fs::File::options()
        .create(true)
        .read(true)
        .write(true)
        .truncate(false)
        .open(path);
    opened.map_err(HubError::at(path))
}

/// Makes a file under another name and moves it into place, so that nobody sees half of it.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    make_folder_for(path)?;
    let draft = path.with_file_name(format!(".{:016x}.tmp", rand::random::<u64>()));
    make(&draft)
        .and_then(|()| fs::rename(&draft, path))
        .map_err(HubError::at(path))
}

fn make_folder_for(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| {
        fs::create_dir_all(folder).map_err(HubError::at(folder))
    })
}
