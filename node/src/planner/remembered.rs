//! The last division of a model over a cluster, kept so that the ranks' caches stay useful.

use std::path::Path;

use partita_engine::{Division, Workload};

use super::Candidate;
use crate::records::Record;

pub(crate) struct Remembered {
    record: Record,
    ranks: usize,
}

impl Remembered {
    /// The file for this model's sizes and these ranks' names, given shares and presence.
    pub(crate) fn new(folder: &Path, workload: &Workload, ranks: &[Candidate]) -> Self {
        let seats: Vec<_> = ranks
            .iter()
            .map(|r| (&r.name, r.share, r.absence.is_none()))
            .collect();
        let identity = serde_json::json!([workload.units(), workload.total_bytes(), seats]);
        Self {
            record: Record::new(folder, &identity),
            ranks: ranks.len(),
        }
    }

    pub(crate) fn read(&self) -> Option<Division> {
        let fits = |it: &Division| it.shares.len() == self.ranks && it.head < Some(self.ranks);
        self.record.read().filter(fits)
    }

    pub(crate) fn write(&self, division: &Division) {
        self.record.write(division);
    }
}
