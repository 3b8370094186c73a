//! Bringing one file into the cache.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Read, Write},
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
            persist(|| part.extend(client, &url, &report), arrived)?;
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
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => waiting(),
            // Some network drives have no locks. The checksum still catches a clash.
            Err(TryLockError::Error(cause)) if cause.kind() == ErrorKind::Unsupported => {
                return Ok(file);
            }
            Err(TryLockError::Error(cause)) => return Err(HubError::at(path)(cause)),
        }
        thread::sleep(Duration::from_millis(100));
    }
}

/// The beginning of a file.
struct Part<'a> {
    path: &'a Path,
    file: File,
    checksum: Context,
    done: u64,
    size: u64,
}

impl<'a> Part<'a> {
    /// Takes over whatever an earlier run left.
    fn open(path: &'a Path, size: u64) -> Result<Self> {
        let file = cache::open(path)?;
        let mut part = Self {
            path,
            file,
            checksum: Context::new(&SHA256),
            done: 0,
            size,
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = part.file.read(&mut buffer).map_err(HubError::at(path))? {
            part.count(&buffer[..count]);
        }
        if part.done > size {
            part.restart()?;
        }
        Ok(part)
    }

    fn count(&mut self, bytes: &[u8]) {
        self.checksum.update(bytes);
        self.done += bytes.len() as u64;
    }

    fn restart(&mut self) -> Result<()> {
        (self.checksum, self.done) = (Context::new(&SHA256), 0);
        File::create(self.path)
            .map(drop)
            .map_err(HubError::at(self.path))
    }

    /// Asks once for the rest.
    fn extend(&mut self, client: &Client, url: &str, report: &dyn Fn(u64)) -> Result<()> {
        report(self.done);
        if self.done >= self.size {
            return Ok(());
        }
        let response = client.get(url, self.done)?;
        if response.status() != 206 {
            self.restart()?;
        } else if !header(&response, "content-range").starts_with(&format!("bytes {}-", self.done))
        {
            return Err(HubError::bad_answer(
                url,
                "the server sent the wrong part of the file",
            ));
        }
        // One byte too many shows that the file is too long.
        let mut body = response
            .into_body()
            .into_reader()
            .take((self.size - self.done).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = body
            .read(&mut buffer)
            .map_err(|e| HubError::interrupted(url, e))?
        {
            self.file
                .write_all(&buffer[..count])
                .map_err(HubError::at(self.path))?;
            self.count(&buffer[..count]);
            report(self.done);
        }
        if self.done < self.size {
            let problem = format!("it ends after {} of {} bytes", self.done, self.size);
            return Err(HubError::interrupted(url, problem));
        }
        Ok(())
    }

    fn finish(self, name: &str, sha256: Option<&str>, blob: &Path) -> Result<()> {
        let Self {
            path,
            file,
            checksum,
            done,
            size,
        } = self;
        file.sync_all().map_err(HubError::at(path))?;
        drop(file);
        let found: String = checksum
            .finish()
            .as_ref()
            .iter()
            .map(|b| format!("{b:02x}"))
            .collect();
        let problem = if done != size {
            "it is longer than listed"
        } else if sha256.is_some_and(|expected| !expected.eq_ignore_ascii_case(&found)) {
            "its checksum is wrong"
        } else {
            return fs::rename(path, blob).map_err(HubError::at(blob));
        };
        fs::remove_file(path).map_err(HubError::at(path))?;
        Err(HubError::Damaged {
            file: name.into(),
            problem,
        })
    }
}
