//! The output file. It is also the only record of what is done, so the two cannot disagree.

use std::{
    collections::{HashMap, HashSet},
    fs::{File, TryLockError},
    io::{self, BufRead, BufReader, Seek, Write},
    path::{Path, PathBuf},
};

use miette::{Report, Result, bail, ensure, miette};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{
    Outcome,
    input::{Input, cannot_read},
};

/// A result's id is this and the number of its request's line.
const ID_PREFIX: &str = "batch_req_";

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    pub answered: usize,
    pub failed: usize,
}

/// A line of the output.
struct Record<'a> {
    /// Of its request's line.
    number: usize,
    custom_id: Option<String>,
    failed: bool,
    text: &'a [u8],
}

/// The fields that are read from a result, or from a reply. Skipping the others has no limit on
/// their depth, which a request's own JSON can add to.
#[derive(Default, Deserialize)]
struct Head {
    id: String,
    custom_id: Option<String>,
    error: Option<IgnoredAny>,
}

impl<'a> Record<'a> {
    fn parse(text: &'a [u8]) -> Option<Self> {
        let head: Head = serde_json::from_slice(text).ok()?;
        Some(Self {
            number: head.id.strip_prefix(ID_PREFIX)?.parse().ok()?,
            custom_id: head.custom_id,
            failed: head.error.is_some(),
            text,
        })
    }
}

fn response(body: &str) -> String {
    let id = json!(serde_json::from_str::<Head>(body).unwrap_or_default().id);
    format!(r#"{{"status_code":200,"request_id":{id},"body":{body}}}"#)
}

impl Journal {
    /// Takes the file for this process alone, and leaves what is in it.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path);
        let file = file.map_err(|cause| cannot_write(path, cause))?;
        let name = path.display();
        if !file.metadata().is_ok_and(|metadata| metadata.is_file()) {
            bail!("{name} is not a regular file, which resuming needs");
        }
        // Some network file systems have no locks, and are used without.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another batch is writing to {name}; give each its own --output");
        }
        Ok(Self {
            path: path.into(),
            file,
            answered: 0,
            failed: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.file
            .metadata()
            .is_ok_and(|metadata| metadata.len() == 0)
    }

    /// The input lines that have their result. A last result that a kill cut short is removed.
    pub(super) fn resume(&mut self) -> Result<HashSet<usize>> {
        let (mut done, mut whole_bytes, mut failed) = (HashSet::new(), 0, 0);
        self.read(|record| {
            done.insert(record.number);
            failed += usize::from(record.failed);
            whole_bytes += record.text.len() as u64;
            Ok(())
        })?;
        (self.answered, self.failed) = (done.len() - failed, failed);
        self.file
            .set_len(whole_bytes)
            .map_err(|cause| cannot_write(&self.path, cause))?;
        Ok(done)
    }

    /// Leaves only the answers, each of which must still have its request on the same line.
    pub(super) fn forget_failures(&mut self, input: &Input) -> Result<()> {
        let ids = input
            .lines()?
            .map(|line| line.map(|line| (line.number, line.custom_id)));
        let ids = ids.collect::<Result<HashMap<_, _>>>()?;
        let unwritable = |cause| cannot_write(&self.path, cause);
        // The output is replaced at once, so that a kill loses no answer.
        let path = self.path.canonicalize().map_err(unwritable)?;
        let mut kept = NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(unwritable)?;
        self.read(|record| {
            if record.failed {
                return Ok(());
            }
            ensure!(
                ids.get(&record.number) == Some(&record.custom_id),
                "line {} of {} is no longer the request that was answered; correct lines in place",
                record.number,
                input.name()
            );
            kept.write_all(record.text).map_err(unwritable)
        })?;
        let permissions = self.file.metadata().map_err(unwritable)?.permissions();
        kept.as_file()
            .set_permissions(permissions)
            .map_err(unwritable)?;
        kept.as_file().sync_all().map_err(unwritable)?;
        kept.persist(&path)
            .map_err(|failure| unwritable(failure.error))?;
        *self = Self::open(&self.path)?;
        Ok(())
    }

    /// Visits each result that is whole.
    fn read(&self, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
        let unreadable = |cause| cannot_read(&self.path, cause);
        let mut reader = BufReader::new(&self.file);
        reader.rewind().map_err(unreadable)?;
        let (mut seen, mut text) = (HashSet::new(), Vec::new());
        for place in 1.. {
            text.clear();
            reader.read_until(b'\n', &mut text).map_err(unreadable)?;
            if !text.ends_with(b"\n") {
                break;
            }
            match Record::parse(&text).filter(|record| seen.insert(record.number)) {
                Some(record) => visit(record)?,
                None => bail!(
                    "line {place} of {} is damaged; delete it to resume",
                    self.path.display()
                ),
            }
        }
        Ok(())
    }

    pub(super) fn record(
        &mut self,
        Outcome {
            number,
            custom_id,
            result,
        }: Outcome,
    ) -> Result<()> {
        let (response, error) = match result {
            Ok(body) => {
                self.answered += 1;
                (response(&body), Value::Null)
            }
            Err(error) => {
                self.failed += 1;
                let error =
                    json!({"code": error.code, "message": error.to_string(), "line": number});
                (Value::Null.to_string(), error)
            }
        };
        let (id, custom_id) = (json!(format!("{ID_PREFIX}{number}")), json!(custom_id));
        let record = format!(
            r#"{{"id":{id},"custom_id":{custom_id},"response":{response},"error":{error}}}"#
        );
        let written = self.file.write_all((record + "\n").as_bytes());
        written.map_err(|cause| cannot_write(&self.path, cause))
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.file
            .sync_all()
            .map_err(|cause| cannot_write(&self.path, cause))
    }
}

pub(super) fn cannot_write(path: &Path, cause: io::Error) -> Report {
    miette!("cannot write {}: {cause}", path.display())
}
