//! Everything that can go wrong on a link.

use std::{io, net::SocketAddr};

use quinn::{ConnectionError, ReadError, ReadExactError, TransportErrorCode, WriteError};

/// A result whose error is the transport's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a link could not be made or used. Each message names its cause in full.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No UDP socket could be opened.
    #[error("cannot open a UDP socket on {address}: {cause}")]
    Socket {
        /// The local address asked for.
        address: SocketAddr,
        /// What the system said.
        cause: io::Error,
    },
    /// Keys could not be made or read.
    #[error("unusable keys: {0}")]
    Keys(String),
    /// The two ends do not hold keys of the same cluster.
    #[error("its keys are not this cluster's; give both ends the same keys")]
    WrongKeys,
    /// The two ends speak different protocols.
    #[error("it runs {theirs} and this end runs {ours}; install the same version on both")]
    Version {
        /// This end's version.
        ours: crate::Version,
        /// The other end's.
        theirs: crate::Version,
    },
    /// Nothing has been heard from the other end for too long.
    #[error("it does not answer")]
    Silent,
    /// The other end closed the link and gave this reason.
    #[error("it closed the connection: {0}")]
    Closed(String),
    /// The link broke for another reason.
    #[error("the connection broke: {0}")]
    Broken(String),
    /// A frame could not be understood.
    #[error("malformed frame: {0}")]
    Malformed(String),
    /// A frame is larger than the limit.
    #[error("oversized frame: a {part} of {bytes} bytes, where the limit is {limit}")]
    Oversized {
        /// `header` or `payload`.
        part: &'static str,
        /// Its size.
        bytes: usize,
        /// The most that is allowed.
        limit: usize,
    },
}

impl From<ConnectionError> for Error {
    fn from(error: ConnectionError) -> Self {
        let tls_alerts = u64::from(TransportErrorCode::crypto(0))..;
        match error {
            ConnectionError::TimedOut => Self::Silent,
            ConnectionError::ApplicationClosed(close) => {
                Self::Closed(String::from_utf8_lossy(&close.reason).into_owned())
            }
            ConnectionError::TransportError(e) if tls_alerts.contains(&e.code.into()) => {
                Self::WrongKeys
            }
            ConnectionError::ConnectionClosed(e) if tls_alerts.contains(&e.error_code.into()) => {
                Self::WrongKeys
            }
            other => Self::Broken(other.to_string()),
        }
    }
}

impl From<WriteError> for Error {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::ConnectionLost(cause) => cause.into(),
            other => Self::Broken(other.to_string()),
        }
    }
}

impl From<ReadExactError> for Error {
    fn from(error: ReadExactError) -> Self {
        match error {
            ReadExactError::ReadError(ReadError::ConnectionLost(cause)) => cause.into(),
            ReadExactError::ReadError(other) => Self::Broken(other.to_string()),
            ReadExactError::FinishedEarly(_) => Self::Malformed("it ends too early".into()),
        }
    }
}
