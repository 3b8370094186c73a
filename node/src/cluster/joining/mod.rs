//! Machines that join by themselves, with a code.
//!
//! A [`Code`] holds the coordinator's addresses, the fingerprint of its keys, and an invitation. The
//! machine links to the coordinator's [`Reception`], checks the fingerprint, and only then shows the
//! invitation and a secret of its own. From then on that secret alone lets it in, so that each machine
//! can be revoked by itself. Both ends keep what they need for that in a file.

mod code;
mod discovery;
mod joined_machines;
mod joiner;
mod reception;
mod store;

use code::Code;
pub use joined_machines::{Invitation, JoinedMachines};
pub use joiner::JoinOptions;
pub(crate) use reception::{Reception, ReceptionSettings};
