//! Partita's links: QUIC with mutual TLS, carrying bounded frames. It knows no tensors.
//!
//! An [`Endpoint`] holds the cluster's [`Keys`] and makes or accepts [`Link`]s. A link carries any
//! number of channels, each an ordered sequence of frames in both directions; a frame is a small
//! serialised header and a payload of raw bytes. A machine that has no keys yet can reach a
//! [public](Endpoint::public) endpoint, which it knows by its [`Fingerprint`].
//!
//! Programs should depend on `partita`. What that does not re-export may change in any release.

mod codec;
mod endpoint;
mod error;
mod fingerprint;
mod frames;
mod keys;
mod link;
mod socket;
mod tuning;

pub use endpoint::{Endpoint, Incoming, Version};
pub use error::{Error, Result};
pub use fingerprint::Fingerprint;
pub use frames::{FrameReader, FrameWriter, MAX_PAYLOAD_BYTES};
pub use keys::Keys;
pub use link::Link;
pub use socket::{SOCKET_BUFFER_BYTES, Socket};
