//! The only module that knows bincode.

use bincode::config::{self, Config};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result, frames::MAX_HEADER_BYTES};

/// bincode counts an integer at its decoded size, which is up to eight times its size as sent.
const DECODED_BYTES: usize = 8 * MAX_HEADER_BYTES;

fn settings() -> impl Config {
    config::standard().with_limit::<DECODED_BYTES>()
}

/// A header as it is sent.
pub(crate) fn encode(header: &impl Serialize) -> Result<Vec<u8>> {
    bincode::serde::encode_to_vec(header, settings()).map_err(|e| Error::Malformed(e.to_string()))
}

pub(crate) fn decode<Header: DeserializeOwned>(bytes: &[u8]) -> Result<Header> {
    match bincode::serde::decode_from_slice(bytes, settings()) {
        Ok((header, used)) if used == bytes.len() => Ok(header),
        Ok(_) => Err(Error::Malformed("its header has bytes left over".into())),
        Err(error) => Err(Error::Malformed(format!(
            "its header cannot be read ({error})"
        ))),
    }
}
