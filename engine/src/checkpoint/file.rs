//! Positioned reads. Nothing is mapped, so a model that a device has copied is in memory once.

use std::{
    fs::{File, Metadata},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use bytes::Bytes;

use super::{faulty, guard::Guard, unreadable};
use crate::{
    error::{Error, Result},
    weights::Source,
};

/// Rows pass through a buffer of this size when only some of their columns are wanted.
const BUFFER_BYTES: usize = 256 << 10;
/// Skipping this much of a row saves more than a system call of its own costs.
const SKIP_BYTES: usize = 4096;

/// An open file of a checkpoint.
pub(super) struct DataFile {
    pub path: PathBuf,
    pub length: u64,
    /// `None` if the file is still to be downloaded.
    file: Option<File>,
    /// Set for files of weights, once their headers are read.
    pub guard: OnceLock<Guard>,
}

impl DataFile {
    pub(super) fn open(path: &Path) -> Result<Arc<Self>> {
        // Opening a pipe would wait for ever.
        let metadata = path.metadata().map_err(unreadable(path))?;
        if !metadata.is_file() {
            return Err(faulty(path, "it is not a regular file"));
        }
        let file = File::open(path).map_err(unreadable(path))?;
        Ok(Arc::new(Self {
            path: path.into(),
            length: metadata.len(),
            file: Some(file),
            guard: OnceLock::new(),
        }))
    }

    /// A file of `length` bytes that is still to be downloaded.
    pub(super) fn absent(path: &Path, length: u64) -> Arc<Self> {
        Arc::new(Self {
            path: path.into(),
            length,
            file: None,
            guard: OnceLock::new(),
        })
    }

    pub(super) fn is_absent(&self) -> bool {
        self.file.is_none()
    }

    pub(super) fn handle(&self) -> Result<&File> {
        (self.file.as_ref()).ok_or_else(|| self.fault("the file has not been downloaded"))
    }

    pub(super) fn metadata(&self) -> Result<Metadata> {
        self.handle()?.metadata().map_err(unreadable(&self.path))
    }

    pub(super) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match self.guard.get() {
            Some(guard) => guard.around(self, || self.read_unguarded(offset, buffer)),
            None => self.read_unguarded(offset, buffer),
        }
    }

    pub(super) fn read_unguarded(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        read_at(self.handle()?, offset, buffer).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.fault("the file is truncated; download it again"),
            _ => unreadable(&self.path)(cause),
        })
    }

    /// Fails unless the file has `length` bytes from `offset` on, which hold `what`.
    pub(super) fn expect(&self, offset: u64, length: u64, what: &str) -> Result<()> {
        let end = offset.saturating_add(length);
        if end <= self.length {
            return Ok(());
        }
        Err(self.fault(format!(
            "the file is truncated or damaged: it has {} bytes, but {what} would end at byte \
             {end}; download it again",
            self.length
        )))
    }

    /// Fails for the few lines that a clone without Git LFS has in place of the weights.
    pub(super) fn refuse_pointer(&self, start: [u8; 8]) -> Result<()> {
        if &start == b"version " {
            return Err(self.fault("it is only a Git LFS pointer; run `git lfs pull`"));
        }
        Ok(())
    }

    pub(super) fn fault(&self, problem: impl Into<String>) -> Error {
        faulty(&self.path, problem)
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < buffer.len() {
        let at = offset + done as u64;
        match std::os::windows::fs::FileExt::seek_read(file, &mut buffer[done..], at)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// Rows of blocks that lie one after another in a file.
pub(super) struct StoredRows {
    pub file: Arc<DataFile>,
    pub offset: u64,
    pub row_blocks: usize,
    pub block_values: usize,
    pub block_bytes: usize,
}

impl Source for StoredRows {
    #[cfg(target_os = "linux")]
    fn prefetch(&self, rows: Range<usize>) {
        use rustix::fs::{Advice, fadvise};

        let stride = (self.row_blocks * self.block_bytes) as u64;
        let offset = self.offset + rows.start as u64 * stride;
        let length = std::num::NonZero::new(rows.len() as u64 * stride);
        if let Some(file) = &self.file.file {
            // The read that follows reports any fault.
            _ = fadvise(file, offset, length, Advice::WillNeed);
        }
    }

    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes> {
        let [start, end] = [columns.start, columns.end].map(|c| c / self.block_values);
        let kept = start * self.block_bytes..end * self.block_bytes;
        let stride = self.row_blocks * self.block_bytes;
        let offset = |row: usize| self.offset + row as u64 * stride as u64 + kept.start as u64;
        let mut bytes = vec![0; rows.len() * kept.len()];
        if kept.len() == stride {
            self.file.read_at(offset(rows.start), &mut bytes)?;
            return Ok(bytes.into());
        }
        let batch = if stride - kept.len() < SKIP_BYTES {
            BUFFER_BYTES.div_ceil(stride)
        } else {
            1
        };
        let mut buffer = vec![0; batch.min(rows.len()) * stride];
        for (first, bytes) in rows
            .step_by(batch)
            .zip(bytes.chunks_mut(batch * kept.len()))
        {
            let span = &mut buffer[..(bytes.len() / kept.len() - 1) * stride + kept.len()];
            self.file.read_at(offset(first), span)?;
            for (to, from) in bytes.chunks_mut(kept.len()).zip(span.chunks(stride)) {
                to.copy_from_slice(&from[..kept.len()]);
            }
        }
        Ok(bytes.into())
    }
}
