//! Small files of what was measured or learnt. One that is missing, damaged, of another version or
//! unwritable is simply made afresh.

use std::{
    fs::{File, TryLockError},
    io::Write,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;

/// One file: a line with the format and a checksum, then JSON.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record(PathBuf);

impl Record {
    /// The file in `folder` for whatever `identity` tells apart.
    pub(crate) fn new(folder: &Path, identity: &serde_json::Value) -> Self {
        let name = blake3::hash(identity.to_string().as_bytes()).to_hex();
        Self(folder.join(&name[..32]))
    }

    pub(crate) fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let text = std::fs::read_to_string(&self.0).ok()?;
        let (_, json) = text
            .split_once('\n')
            .filter(|(first, json)| *first == heading(json))?;
        serde_json::from_str(json).ok()
    }

    /// Makes it this process's for as long as the result lives, unless it is another's.
    pub(crate) fn claim(&self) -> Option<File> {
        std::fs::create_dir_all(self.0.parent()?).ok()?;
        let lock = File::create(self.0.with_extension("lock")).ok()?;
        lock.try_lock().ok().map(|()| lock)
    }

    pub(crate) fn is_claimed(&self) -> bool {
        let lock = File::open(self.0.with_extension("lock"));
        lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub(crate) fn write(&self, content: &impl Serialize) {
        let write = || {
            let folder = self.0.parent().unwrap_or(&self.0);
            let json = serde_json::to_string(content)?;
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(format!("{}\n{json}", heading(&json)).as_bytes())?;
            file.persist(&self.0).map_err(std::io::Error::from)
        };
        if let Err(cause) = write() {
            tracing::warn!("cannot keep {}: {cause}", self.0.display());
        }
    }
}

fn heading(json: &str) -> String {
    format!("partita {FORMAT} {}", blake3::hash(json.as_bytes()))
}
