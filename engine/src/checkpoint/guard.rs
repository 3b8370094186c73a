//! Noticing that a checkpoint was overwritten while it is in use.
//!
//! Weights are read long after a file is opened: the embedding for every token, and the rest when
//! ranks come and go. Bytes of another checkpoint would give text from neither model.

use std::{
    fmt,
    fs::Metadata,
    hash::{DefaultHasher, Hasher},
    sync::{Arc, Mutex, PoisonError},
    time::SystemTime,
};

use super::{file::DataFile, tensor::Tensors};
use crate::error::{Error, Result};

/// A fingerprint covers this many evenly spread samples, shared among a checkpoint's files.
const SAMPLES: usize = 2048;
const LEAST_SAMPLES_PER_FILE: usize = 32;
const SAMPLE_BYTES: usize = 4096;

/// What the file system changes when a file is written. Asking for it takes one system call.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
    /// `cp -p` can restore the time of modification, but not this one.
    status_changed: [i64; 2],
}

impl Stamp {
    fn new(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let status_changed = {
            use std::os::unix::fs::MetadataExt;
            [metadata.ctime(), metadata.ctime_nsec()]
        };
        #[cfg(not(unix))]
        let status_changed = [0; 2];
        Self {
            length: metadata.len(),
            modified: metadata.modified().ok(),
            status_changed,
        }
    }

    fn of(file: &DataFile) -> Result<Self> {
        file.metadata().map(|metadata| Self::new(&metadata))
    }
}

/// What one file was like when it was opened.
pub(super) struct Guard {
    samples: usize,
    fingerprint: u64,
    /// The latest stamp, and whether the file had its first contents then.
    seen: Mutex<(Stamp, bool)>,
}

impl Guard {
    fn new(file: &DataFile, samples: usize) -> Result<Self> {
        let stamp = Stamp::of(file)?;
        Ok(Self {
            samples,
            fingerprint: fingerprint(file, samples)?,
            seen: Mutex::new((stamp, true)),
        })
    }

    /// Runs `read`, and fails unless the file had its first contents all the while.
    pub(super) fn around(
        &self,
        file: &DataFile,
        mut read: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (before, was_intact) = *self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = read();
        // A write changes the stamp before the bytes, so one look after the read is enough.
        if was_intact && Stamp::of(file)? == before {
            return outcome;
        }
        let before = self.check(file)?;
        let outcome = read();
        if Stamp::of(file)? == before {
            outcome
        } else {
            Err(changed(file))
        }
    }

    /// The file's stamp, if it has its first contents. So a file that was only renamed or touched
    /// stays in use, and one that was damaged is used again once it is restored.
    fn check(&self, file: &DataFile) -> Result<Stamp> {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let stamp = Stamp::of(file)?;
        if stamp != seen.0 {
            let intact = stamp.length == file.length
                && fingerprint(file, self.samples)? == self.fingerprint
                && Stamp::of(file)? == stamp;
            *seen = (stamp, intact);
        }
        seen.1.then_some(stamp).ok_or_else(|| changed(file))
    }
}

fn fingerprint(file: &DataFile, samples: usize) -> Result<u64> {
    let step = file
        .length
        .div_ceil(samples as u64)
        .max(SAMPLE_BYTES as u64);
    let (mut hasher, mut sample) = (DefaultHasher::new(), [0; SAMPLE_BYTES]);
    for offset in (0..file.length.div_ceil(step)).map(|index| index * step) {
        let sample = &mut sample[..(file.length - offset).min(SAMPLE_BYTES as u64) as usize];
        file.read_unguarded(offset, sample)?;
        hasher.write(sample);
    }
    Ok(hasher.finish())
}

fn changed(file: &DataFile) -> Error {
    file.fault(
        "the file was overwritten or truncated after the model was opened; restore it, or start \
         again to use the new one",
    )
}

/// The files that a model's weights are read from.
#[derive(Clone, Default)]
pub(crate) struct WeightFiles(Vec<Arc<DataFile>>);

impl WeightFiles {
    /// Guards every later read of the files that hold `tensors`.
    pub(super) fn guard(tensors: &Tensors) -> Result<Self> {
        let mut files: Vec<_> = tensors.values().map(|it| it.file.clone()).collect();
        files.sort_by_key(Arc::as_ptr);
        files.dedup_by(|a, b| Arc::ptr_eq(a, b));
        for file in &files {
            let samples = (SAMPLES / files.len()).max(LEAST_SAMPLES_PER_FILE);
            let guard = Guard::new(file, samples)?;
            file.guard.get_or_init(|| guard);
        }
        Ok(Self(files))
    }

    pub(crate) fn check(&self) -> Result<()> {
        for file in &self.0 {
            file.guard
                .get()
                .map(|guard| guard.check(file))
                .transpose()?;
        }
        Ok(())
    }
}

impl fmt::Debug for WeightFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WeightFiles")
    }
}
