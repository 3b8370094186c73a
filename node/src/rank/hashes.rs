//! The hashes of the coordinator's shards, kept between runs. A rank that has a shard on its disk
//! needs only its hash, and computing that would read the whole shard.

use std::{
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
};

use partita_engine::{Format, Matrix};
use serde_json::{Value, json};

use crate::{
    Result,
    limits::BAND_BYTES,
    protocol::{Origin, ShardKey},
    records::Record,
};

/// What the file system says of a checkpoint's files. Any write to one of them changes it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FileStamps(Vec<Value>);

impl FileStamps {
    /// Of all that lies in a checkpoint folder, or of a `.gguf` file and its other parts.
    pub(crate) fn of(model: &Path) -> io::Result<Self> {
        let model = std::path::absolute(model)?;
        let name = model.file_name().unwrap_or_default().to_string_lossy();
        let mut files = match (name.rsplit_once("-00001-of-"), model.parent()) {
            _ if model.is_dir() => files_in(&model, "")?,
            (Some((stem, _)), Some(folder)) => files_in(folder, stem)?,
            _ => vec![model.clone()],
        };
        files.sort();
        let stamp = |file: &PathBuf| Ok(json!([file.to_string_lossy(), stamp(&file.metadata()?)]));
        files.iter().map(stamp).collect::<io::Result<_>>().map(Self)
    }
}

fn files_in(folder: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(prefix) && entry.path().is_file() {
            files.push(entry.path());
        }
    }
    Ok(files)
}

fn stamp(file: &Metadata) -> String {
    // `cp -p` can restore the time of modification, but not the time of the last change.
    #[cfg(unix)]
    let identity = {
        use std::os::unix::fs::MetadataExt;
        (file.ino(), file.ctime(), file.ctime_nsec())
    };
    #[cfg(not(unix))]
    let identity = file.created().ok();
    format!("{:?}", (file.len(), file.modified().ok(), identity))
}

/// A folder with a file for each shard that was hashed.
#[derive(Clone, Debug)]
pub(crate) struct KnownHashes {
    folder: PathBuf,
    checkpoint: Value,
}

impl KnownHashes {
    pub(crate) fn new(folder: PathBuf, files: &FileStamps, quantize: Option<Format>) -> Self {
        let checkpoint = json!([env!("CARGO_PKG_VERSION"), files.0, quantize]);
        Self { folder, checkpoint }
    }

    /// The hash of the `matrices` at `origin`. One from an earlier run is taken only if the files
    /// are untouched since, and the first row of every matrix is still the same. Blocks.
    pub(super) fn get(&self, origin: &Origin, matrices: &[Matrix]) -> Result<ShardKey> {
        let mut sample = blake3::Hasher::new();
        for matrix in matrices {
            sample.update(format!("{matrix:?}").as_bytes());
            if let Some(first_row) = matrix.bands(1).next() {
                sample.update(&first_row.read()?);
            }
        }
        let identity = json!([self.checkpoint, origin, sample.finalize().to_string()]);
        let record = Record::new(&self.folder, &identity);
        if let Some(key) = record.read() {
            return Ok(key);
        }
        hash(matrices).inspect(|key| record.write(key))
    }
}

/// Reads all of `matrices`. Blocks.
pub(super) fn hash(matrices: &[Matrix]) -> Result<ShardKey> {
    let mut hasher = blake3::Hasher::new();
    for band in matrices.iter().flat_map(|it| it.bands(BAND_BYTES)) {
        hasher.update(&band.read()?);
    }
    Ok(hasher.finalize().into())
}
