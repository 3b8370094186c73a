//! The files of a repository at one commit, in the form that huggingface_hub caches them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    format_version: u32,
    pub(super) files: BTreeMap<String, RemoteFile>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RemoteFile {
    pub(super) size: u64,
    pub(super) blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) xet_hash: Option<String>,
}

impl Listing {
    /// Leaves out any file whose name could lead out of the cache.
    pub(super) fn new(files: impl IntoIterator<Item = (String, RemoteFile)>) -> Self {
        let files = files.into_iter().filter(|(name, _)| stays_inside(name));
        Self {
            format_version: FORMAT_VERSION,
            files: files.collect(),
        }
    }

    pub(super) fn from_json(json: &[u8]) -> Option<Self> {
        let listing: Self = serde_json::from_slice(json).ok()?;
        (listing.format_version == FORMAT_VERSION).then(|| Self::new(listing.files))
    }
}

impl RemoteFile {
    /// The name of its content in the cache. The hub hides it from those who lack access.
    pub(super) fn blob(&self) -> Option<&str> {
        Some(self.lfs_sha256.as_deref().unwrap_or(&self.blob_id)).filter(|hash| is_hash(hash))
    }
}

pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether a relative path stays under its folder, on Windows too.
pub(super) fn stays_inside(name: &str) -> bool {
    !name.contains(|c: char| c == '\\' || c == ':' || c.is_control())
        && name
            .split('/')
            .all(|part| !part.trim_matches(['.', ' ']).is_empty())
}
