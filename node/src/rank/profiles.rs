//! Where a machine keeps its devices' profiles.

use std::path::PathBuf;

use partita_engine::{Profile, ProfileStore};

use crate::records::Record;

/// A folder with a file for each device, driver and release.
pub(super) struct Profiles(pub PathBuf);

impl Profiles {
    fn record(&self, identity: &str) -> Record {
        // Home folders are often shared between machines.
        let host = sysinfo::System::host_name().unwrap_or_default();
        Record::new(
            &self.0,
            &serde_json::json!([host, identity, env!("CARGO_PKG_VERSION")]),
        )
    }
}

impl ProfileStore for Profiles {
    fn read(&self, identity: &str) -> Option<Profile> {
        self.record(identity).read()
    }

    fn write(&self, identity: &str, profile: &Profile) {
        self.record(identity).write(profile);
    }
}
