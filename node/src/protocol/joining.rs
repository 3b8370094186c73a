//! How a machine asks a coordinator to take it in.

use serde::{Deserialize, Serialize};

use super::Secret;

/// Sent only once the coordinator has proved its keys.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    /// What the machine is known by, once it has joined.
    pub secret: Secret,
    /// From a code. It is needed only the first time.
    pub invitation: Option<Secret>,
    /// What it would like to be called.
    pub name: String,
    pub share: Option<f64>,
    /// The keys with which the job's other ranks reach it.
    pub keys: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum JoinAnswer {
    /// With the machine's name in the cluster.
    Admitted(String),
    /// The machine has never joined or was revoked, and brings no invitation.
    Unknown,
    /// With the cause. Asking again would not help.
    Refused(String),
}
