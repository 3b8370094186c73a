//! Weights kept on disk between runs: one file for each shard, named by its hash.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Once,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use bytesize::ByteSize;
use tempfile::NamedTempFile;

use super::Disk;
use crate::protocol::ShardKey;

/// Opens every entry. One of another format counts as missing.
const HEADER: &[u8; 16] = b"partita-cache 1\n";

/// Begins the name of an entry that is still being written.
const UNFINISHED: &str = "unfinished-";

/// Left free on the disk, whatever the limit.
const SPARE_BYTES: u64 = 1 << 30;

/// A process that is frozen while it holds the lock must not hold up the others.
const LOCK_TRIES: u32 = 200;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Where a cache is and how large it may grow.
#[derive(Clone, Debug)]
pub(crate) struct Cache {
    pub folder: PathBuf,
    pub limit: u64,
}

/// One job's use of a cache.
pub(crate) struct OpenCache {
    cache: Cache,
    /// Entries used since then stay. Otherwise a shard larger than the cache would push out its own
    /// beginning, and nothing would ever be found.
    opened: SystemTime,
    warning: Once,
}

impl Cache {
    pub(crate) fn open(&self) -> OpenCache {
        OpenCache {
            cache: self.clone(),
            opened: SystemTime::now(),
            warning: Once::new(),
        }
    }
}

impl Disk for OpenCache {
    fn read(&self, key: &ShardKey, length: usize) -> Option<Bytes> {
        let path = self.path(key);
        let mut file = File::open(&path).ok()?;
        let Some(bytes) = content(&mut file, length).filter(|bytes| blake3::hash(bytes) == *key)
        else {
            tracing::warn!(
                "{} is damaged or of another format, and is fetched again",
                path.display()
            );
            let _ = fs::remove_file(&path);
            return None;
        };
        let _ = file.set_modified(SystemTime::now());
        Some(bytes.into())
    }

    fn write(&self, key: &ShardKey, parts: &[Bytes]) {
        if let Err(cause) = self.store(key, parts) {
            let folder = self.cache.folder.display();
            self.warning.call_once(|| {
                tracing::warn!("weights will be sent again next time: cache {folder}: {cause}");
            });
        }
    }
}

impl OpenCache {
    fn path(&self, key: &ShardKey) -> PathBuf {
        self.cache
            .folder
            .join(blake3::Hash::from(*key).to_hex().as_str())
    }

    /// Nothing is synced: an entry that a power cut tears fails its checksum.
    fn store(&self, key: &ShardKey, parts: &[Bytes]) -> io::Result<()> {
        let length = HEADER.len() + parts.iter().map(Bytes::len).sum::<usize>();
        let mut file = self.reserve(length as u64)?;
        file.write_all(HEADER)?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.as_file().set_modified(SystemTime::now())?;
        Ok(file.persist(self.path(key)).map(drop)?)
    }

    /// A file of its final size, so that other processes count it from the start.
    fn reserve(&self, length: u64) -> io::Result<NamedTempFile> {
        let Cache { folder, limit } = &self.cache;
        fs::create_dir_all(folder)?;
        let _lock = lock(folder)?;
        let mut entries = entries(folder)?;
        entries.sort();
        let used: u64 = entries.iter().map(|entry| entry.bytes).sum();
        let room = used
            .saturating_add(free_space(folder))
            .saturating_sub(SPARE_BYTES)
            .min(*limit);
        entries.retain(|entry| entry.used < self.opened);
        let mut excess = (used + length).saturating_sub(room);
        if excess > entries.iter().map(|entry| entry.bytes).sum() {
            return Err(io::Error::other(match room < *limit {
                true => "its disk is full".into(),
                false => format!("it is full at {}; raise its size", ByteSize(*limit)),
            }));
        }
        for entry in entries {
            if excess > 0 && fs::remove_file(entry.path).is_ok() {
                excess = excess.saturating_sub(entry.bytes);
            }
        }
        let file = NamedTempFile::with_prefix_in(UNFINISHED, folder)?;
        file.as_file().set_len(length)?;
        file.as_file().set_modified(SystemTime::now())?;
        Ok(file)
    }
}

fn content(file: &mut File, length: usize) -> Option<Vec<u8>> {
    let mut header = [0; HEADER.len()];
    file.read_exact(&mut header).ok()?;
    let whole = file.metadata().ok()?.len() == (HEADER.len() + length) as u64;
    let mut bytes = (whole && header == *HEADER).then(|| Vec::with_capacity(length))?;
    file.read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn lock(folder: &Path) -> io::Result<File> {
    let file = File::options()
        .append(true)
        .create(true)
        .open(folder.join("lock"))?;
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            // On a file system without locks the limit is only less exact.
            _ => return Ok(file),
        }
    }
    Err(io::Error::other("another process keeps it locked"))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    used: SystemTime,
    bytes: u64,
    path: PathBuf,
}

/// The cache's own files, and nothing else that lies in its folder.
fn entries(folder: &Path) -> io::Result<Vec<Entry>> {
    let entry = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let ours = name.starts_with(UNFINISHED) || blake3::Hash::from_hex(&name).is_ok();
        let facts = file.metadata().ok().filter(|_| ours)?;
        Some(Entry {
            used: facts.modified().ok()?,
            bytes: facts.len(),
            path: file.path(),
        })
    };
    Ok(fs::read_dir(folder)?.flatten().filter_map(entry).collect())
}

#[cfg(unix)]
fn free_space(folder: &Path) -> u64 {
    rustix::fs::statvfs(folder).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
fn free_space(_: &Path) -> u64 {
    u64::MAX
}
