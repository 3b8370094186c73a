//! The last division of a model over a cluster, kept so that the ranks' caches stay useful.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use partita_engine::{Division, Workload};
use serde::{Deserialize, Serialize};

use super::Candidate;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    division: Division,
}

/// One small file. If it is missing, damaged or unwritable, the plan is simply chosen afresh.
pub(crate) struct Remembered {
    path: PathBuf,
    ranks: usize,
}

impl Remembered {
    /// The file for this model's sizes and these ranks' names, given shares and presence.
    pub(crate) fn new(folder: &Path, workload: &Workload, ranks: &[Candidate]) -> Self {
        let seats: Vec<_> = ranks.iter().map(|r| (&r.name, r.share, r.absence.is_none())).collect();
        let identity = serde_json::json!([workload.stages(), workload.total_bytes(), seats]);
        let name = blake3::hash(identity.to_string().as_bytes()).to_hex();
        Self { path: folder.join(&name[..32]).with_extension("json"), ranks: ranks.len() }
    }

    pub(crate) fn read(&self) -> Option<Division> {
        let Record { format, division } =
            serde_json::from_slice(&std::fs::read(&self.path).ok()?).ok()?;
        let fits = division.shares.len() == self.ranks && division.head < Some(self.ranks);
        (format == FORMAT && fits).then_some(division)
    }

    pub(crate) fn write(&self, division: Division) {
        let write = || {
            let folder = self.path.parent().unwrap_or(Path::new("."));
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec(&Record { format: FORMAT, division })?)?;
            file.persist(&self.path).map_err(std::io::Error::from)
        };
        if let Err(cause) = write() {
            tracing::warn!("cannot keep the plan in {}: {cause}", self.path.display());
        }
    }
}
