//! The keys that listening ranks and their coordinators share.

use std::{
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use partita_transport::Keys;

use super::folders;
use crate::{Error, Result};

/// A hundred times what [`create_keys`] writes.
const MAX_BYTES: u64 = 64 << 10;

/// Where the keys are unless a path is given: `~/.config/partita/keys.pem`.
pub fn default_keys() -> Result<PathBuf> {
    let homeless = || Error::Settings("there is no home folder: say where the keys are".into());
    Ok(folders::settings().ok_or_else(homeless)?.join("keys.pem"))
}

/// Writes new keys that only their owner can read. Says `false`, and changes nothing, if `path`
/// holds keys already.
pub fn create_keys(path: impl AsRef<Path>) -> Result<bool> {
    let path = &folders::expand(path.as_ref());
    if path.exists() {
        return read(Some(path)).map(|_| false);
    }
    let keys = Keys::generate()?;
    let write = || {
        let path = std::path::absolute(path)?;
        let folder = path.parent().unwrap_or(&path);
        fs::create_dir_all(folder)?;
        // A temporary file has mode 0600 from its first moment.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(keys.to_pem().as_bytes())?;
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist_noclobber(&path).map(|_| true)?)
    };
    write().map_err(|cause| Error::Settings(format!("cannot write {}: {cause}", path.display())))
}

pub(super) fn read(path: Option<&Path>) -> Result<Keys> {
    let path = path.map_or_else(default_keys, |path| Ok(folders::expand(path)))?;
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::Settings(format!(
            "cannot use the keys in {}: {cause}; make keys once with `partita init`, \
             and copy that file to every machine",
            path.display()
        ))
    };
    let file = fs::File::open(&path).map_err(|cause| unusable(&cause))?;
    let pem = io::read_to_string((&file).take(MAX_BYTES)).map_err(|cause| unusable(&cause))?;
    let keys = Keys::from_pem(pem.trim_start_matches('\u{feff}')).map_err(|e| unusable(&e))?;
    #[cfg(unix)]
    if file
        .metadata()
        .is_ok_and(|facts| std::os::unix::fs::MetadataExt::mode(&facts) & 0o077 != 0)
    {
        tracing::warn!(
            "other users can read the keys: run `chmod 600 {}`",
            path.display()
        );
    }
    Ok(keys)
}
