//! Random bytes that prove who holds them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Address;

/// 128 bits. It never shows in a log, and is compared in constant time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Secret(pub [u8; 16]);

impl Secret {
    pub(crate) fn random() -> Self {
        Self(rand::random())
    }

    /// What may be stored in its place.
    pub(crate) fn hash(self) -> blake3::Hash {
        blake3::hash(&self.0)
    }

    /// What the rank at `address` shows to the rank that has this secret. It proves no other address.
    pub(crate) fn ticket_for(self, address: Address) -> Self {
        let hash = blake3::keyed_hash(self.hash().as_bytes(), &(address as u64).to_le_bytes());
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.hash() == other.hash()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
