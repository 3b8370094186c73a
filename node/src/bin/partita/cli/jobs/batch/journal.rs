//! The output file. It is also the only record of what is done, so the two cannot disagree.

use std::{
    collections::HashSet,
    fs::{File, TryLockError},
    io::{self, BufRead, BufReader, Write},
    path::{Path, PathBuf},
};

use miette::{Report, Result, bail, miette};
use serde_json::{Value, json};

use super::{Outcome, input::cannot_read};

/// A result's id is this and the number of its request's line.
const ID_PREFIX: &str = "batch_req_";

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    pub answered: usize,
    pub failed: usize,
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
        let mut reader = BufReader::new(&self.file);
        let (mut done, mut whole_bytes, mut text) = (HashSet::new(), 0, Vec::new());
        for place in 1.. {
            text.clear();
            reader
                .read_until(b'\n', &mut text)
                .map_err(|cause| cannot_read(&self.path, cause))?;
            if !text.ends_with(b"\n") {
                break;
            }
            let record: Value = serde_json::from_slice(&text).unwrap_or_default();
            let number = record["id"]
                .as_str()
                .and_then(|id| id.strip_prefix(ID_PREFIX)?.parse().ok());
            if !number.is_some_and(|number| done.insert(number)) {
                bail!(
                    "line {place} of {} is damaged; delete it to resume",
                    self.path.display()
                );
            }
            *if record["error"].is_null() {
                &mut self.answered
            } else {
                &mut self.failed
            } += 1;
            whole_bytes += text.len() as u64;
        }
        self.file
            .set_len(whole_bytes)
            .map_err(|cause| cannot_write(&self.path, cause))?;
        Ok(done)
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
                (
                    Some(json!({"status_code": 200, "request_id": body["id"], "body": body})),
                    None,
                )
            }
            Err(error) => {
                self.failed += 1;
                (
                    None,
                    Some(json!({"code": error.code, "message": error.to_string(), "line": number})),
                )
            }
        };
        let id = format!("{ID_PREFIX}{number}");
        let record =
            json!({"id": id, "custom_id": custom_id, "response": response, "error": error});
        let written = self.file.write_all(format!("{record}\n").as_bytes());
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
