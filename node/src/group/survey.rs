//! What a running job has measured of its ranks, kept in a file for `plan` and `doctor`. Beside that
//! job they could not measure for themselves: its memory is taken, and joined machines know only it.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{Slot, SlotKind};
use crate::{
    planner::{Candidate, HomeDevices, Pair},
    protocol::LinkSpeed,
    records::Record,
};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Survey {
    /// The coordinator's process.
    pub process: u32,
    pub ranks: Vec<Candidate>,
    pub home: HomeDevices,
    pub links: Vec<(Pair, Option<LinkSpeed>)>,
}

impl Survey {
    /// That of the job which is running on `slots` from this machine, if there is one. Blocks.
    pub(crate) fn of_running_job(folder: &Path, slots: &[Slot]) -> Option<Self> {
        let record = record(folder, slots);
        record.is_claimed().then(|| record.read())?
    }

    /// The job, in words.
    pub(crate) fn job(&self) -> String {
        format!("the job of process {}", self.process)
    }
}

/// A job's claim to the file for its cluster. The file counts only while that lasts.
pub(super) struct SurveyFile {
    folder: PathBuf,
    claim: Option<(Record, File)>,
}

impl SurveyFile {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            claim: None,
        }
    }

    /// Does nothing if another job runs on the same `slots`. Blocks.
    pub(super) fn write(&mut self, slots: &[Slot], survey: &Survey) {
        let record = record(&self.folder, slots);
        if self.claim.as_ref().is_none_or(|(held, _)| *held != record) {
            self.claim = record.claim().map(|lock| (record, lock));
        }
        if let Some((record, _)) = &self.claim {
            record.write(survey);
        }
    }
}

fn record(folder: &Path, slots: &[Slot]) -> Record {
    let listed = slots.iter().filter(|slot| slot.kind != SlotKind::Joined);
    let mut listed = Vec::from_iter(listed.map(|it| format!("{:?}", (&it.name, &it.kind))));
    listed.sort();
    // Home folders are often shared between machines.
    let host = sysinfo::System::host_name().unwrap_or_default();
    Record::new(folder, &serde_json::json!([host, listed]))
}
