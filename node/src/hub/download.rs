//! Bringing one file into the cache.
//!
//! Some network file systems grant a lock to everyone who asks, so the lock only saves work. Two
//! writers cannot spoil a file: each puts the same bytes at the same places, and the checksum is
//! taken from the disk.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
    thread,
    time::Duration,
};

use ring::digest::{Context, SHA256};

use super::{
    HubError, Progress, Result,
    cache::{self, Snapshot, size_of},
    client::{Client, header, persist},
    listing::RemoteFile,
};

const BUFFER_BYTES: usize = 1 << 18;

/// The most that one request asks for. The hub refuses to send over 50 GB at once.
const REQUEST_BYTES: u64 = if cfg!(test) { 1 << 16 } else { 1 << 33 };

/// The bytes that the next request for a file of `size` asks for.
pub(super) fn next_range(done: u64, size: u64) -> Range<u64> {
    done..size.min(done.saturating_add(REQUEST_BYTES))
}

/// Downloads `name` unless it is here. Only a whole, checked file ever gets its final name.
pub(super) fn download(
    client: &Client,
    snapshot: &Snapshot,
    name: &str,
    file: &RemoteFile,
    progress: Progress,
) -> Result<()> {
    let is_here = || snapshot.holds(name, Some(file.size));
    if is_here() {
        return Ok(());
    }
    let hash = file.blob().ok_or_else(|| client.refused(403))?;
    let blob = snapshot.repository.blob(hash);
    let draft = blob.with_extension("incomplete");
    let arrived = || size_of(&draft).unwrap_or(0);
    let report = |done: u64| progress(name, done.min(file.size), file.size);

    let _lock = lock(&snapshot.repository.lock(hash), || report(arrived()))?;
    if !is_here() {
        if size_of(&blob) != Some(file.size) {
            let url = client.file_url(&snapshot.commit, name);
            let mut part = Part::open(&draft, file.size)?;
            persist(|| part.complete(client, name, &url, &report), arrived)?;
            part.finish(name, file.lfs_sha256.as_deref(), &blob)?;
        }
        snapshot.link(name, hash)?;
    }
    report(file.size);
    Ok(())
}

/// Waits for whoever else is downloading the same file. The system frees the lock if they die.
fn lock(path: &Path, waiting: impl Fn()) -> Result<File> {
    let file = cache::open(path)?;
    loop {
        match file.try_lock() {
            // Some network drives have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => return Ok(file),
            Err(TryLockError::WouldBlock) => waiting(),
        }
        thread::sleep(Duration::from_millis(100));
    }
}

/// The beginning of a file.
struct Part<'a> {
    path: &'a Path,
    file: File,
    done: u64,
    size: u64,
}

impl<'a> Part<'a> {
    /// Takes over whatever an earlier run left.
    fn open(path: &'a Path, size: u64) -> Result<Self> {
        if size_of(path) > Some(size) {
            fs::remove_file(path).map_err(HubError::at(path))?;
        }
        let file = cache::open(path)?;
        let done = file.metadata().map_err(HubError::at(path))?.len();
        Ok(Self {
            path,
            file,
            done,
            size,
        })
    }

    /// Asks for the rest, until it is here or a request fails.
    fn complete(
        &mut self,
        client: &Client,
        name: &str,
        url: &str,
        report: &dyn Fn(u64),
    ) -> Result<()> {
        report(self.done);
        while self.done < self.size {
            let mut range = next_range(self.done, self.size);
            let response = client.get(url, Some(&range))?;
            if response.status() != 206 {
                range = 0..self.size;
            } else if !header(&response, "content-range")
                .starts_with(&format!("bytes {}-", range.start))
            {
                return Err(HubError::bad_answer(
                    url,
                    "the server sent the wrong part of the file",
                ));
            }
            let mut body = response.into_body().into_reader();
            self.receive(&mut body, range, url, report)?;
            if self.done == self.size && body.read(&mut [0]).is_ok_and(|count| count > 0) {
                return Err(self.discard(name, "it is longer than listed"));
            }
        }
        Ok(())
    }

    /// Writes `range` of the file from `body`.
    fn receive(
        &mut self,
        body: impl Read,
        range: Range<u64>,
        url: &str,
        report: &dyn Fn(u64),
    ) -> Result<()> {
        self.done =
            (self.file.seek(SeekFrom::Start(range.start))).map_err(HubError::at(self.path))?;
        let (mut body, mut buffer) = (body.take(range.end - range.start), vec![0; BUFFER_BYTES]);
        while let count @ 1.. = body
            .read(&mut buffer)
            .map_err(|e| HubError::interrupted(url, e))?
        {
            self.file
                .write_all(&buffer[..count])
                .map_err(HubError::at(self.path))?;
            self.done += count as u64;
            report(self.done);
        }
        if self.done < range.end {
            let problem = format!("it ends after {} of {} bytes", self.done, self.size);
            return Err(HubError::interrupted(url, problem));
        }
        Ok(())
    }

    fn finish(mut self, name: &str, sha256: Option<&str>, blob: &Path) -> Result<()> {
        self.file.sync_all().map_err(HubError::at(self.path))?;
        if let Some(expected) = sha256 {
            let found = self.checksum().map_err(HubError::at(self.path))?;
            if !expected.eq_ignore_ascii_case(&found) {
                return Err(self.discard(name, "its checksum is wrong"));
            }
        }
        drop(self.file);
        match fs::rename(self.path, blob) {
            // Another writer of the same file has moved it.
            Err(_) if size_of(blob) == Some(self.size) => Ok(()),
            moved => moved.map_err(HubError::at(blob)),
        }
    }

    fn checksum(&mut self) -> io::Result<String> {
        self.file.rewind()?;
        let (mut checksum, mut buffer) = (Context::new(&SHA256), vec![0; BUFFER_BYTES]);
        while let count @ 1.. = self.file.read(&mut buffer)? {
            checksum.update(&buffer[..count]);
        }
        let bytes = checksum.finish();
        Ok(bytes
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect())
    }

    fn discard(&self, name: &str, problem: &'static str) -> HubError {
        match fs::remove_file(self.path) {
            Ok(()) => HubError::Damaged {
                file: name.into(),
                problem,
            },
            Err(cause) => HubError::at(self.path)(cause),
        }
    }
}
