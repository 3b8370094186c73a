//! Files of JSON that only their owner can read, and locks beside them.

use std::{
    fmt,
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Read, Write},
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{Error, Result, cluster::folders};

/// Each file has this as its `format`.
const FORMAT: u64 = 1;

/// A kilobyte for each rank that a cluster may have, and more.
const MAX_BYTES: u64 = 4 << 20;

/// `~/.config/partita`, unless another is `chosen`.
pub(super) fn folder(chosen: Option<&Path>) -> Result<PathBuf> {
    let homeless =
        || Error::Settings("there is no home folder: set HOME or XDG_CONFIG_HOME".into());
    (chosen.map(folders::expand).or_else(folders::settings)).ok_or_else(homeless)
}

/// `None` if there is no such file.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match File::open(path).and_then(|file| io::read_to_string(file.take(MAX_BYTES))) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        text => text.map_err(|cause| failure("read", path, &cause))?,
    };
    let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let name = path.display();
    if let Some(format) = json["format"].as_u64().filter(|&format| format != FORMAT) {
        return Err(Error::Settings(format!(
            "{name} has format {format}, and this Partita reads {FORMAT}; upgrade Partita"
        )));
    }
    // The parser's own message could quote a secret.
    let damaged = |_| Error::Settings(format!("{name} is damaged; delete it, and join anew"));
    serde_json::from_value(json).map(Some).map_err(damaged)
}

/// Replaces the file whole or not at all.
pub(super) fn write(path: &Path, content: &impl Serialize) -> Result<()> {
    let write = || {
        let mut json = json!({ "format": FORMAT });
        if let (Value::Object(all), Value::Object(fields)) = (&mut json, json!(content)) {
            all.extend(fields);
        }
        // A temporary file has mode 0600 from its first moment.
        let mut file = tempfile::NamedTempFile::new_in(made_parent(path)?)?;
        writeln!(file, "{json:#}")?;
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().map_err(|cause| failure("write", path, &cause))
}

/// Held until it is dropped, or its process ends.
pub(super) struct Lock(#[expect(dead_code, reason = "closing it unlocks")] File);

impl Lock {
    /// `None` if another holds it.
    pub(super) fn try_new(path: &Path) -> Result<Option<Self>> {
        let file = open_lock(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            // On a file system without locks, only two users at once would go wrong.
            _ => Ok(Some(Self(file))),
        }
    }

    pub(super) fn wait_for(path: &Path) -> Result<Self> {
        let file = open_lock(path)?;
        let _ = file.lock();
        Ok(Self(file))
    }
}

fn open_lock(path: &Path) -> Result<File> {
    let opened = made_parent(path).and_then(|_| File::create(path));
    opened.map_err(|cause| failure("write", path, &cause))
}

fn made_parent(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map(|()| folder)
}

fn failure(verb: &str, path: &Path, cause: &dyn fmt::Display) -> Error {
    Error::Settings(format!("cannot {verb} {}: {cause}", path.display()))
}
