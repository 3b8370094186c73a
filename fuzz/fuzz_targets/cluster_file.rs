//! Any bytes as a cluster file give a cluster or an error that can be shown.

#![no_main]

use std::{fs, sync::LazyLock};

use partita::Cluster;
use tempfile::NamedTempFile;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fs::write(FILE.path(), bytes).unwrap();
    if let Err(error) = Cluster::from_file(FILE.path()) {
        assert!(!error.to_string().is_empty());
    }
});
