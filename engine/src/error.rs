//! Everything that can go wrong in the engine.

use std::{fmt, io, path::PathBuf};

/// A result whose error is the engine's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the engine refused or failed. Each message names its cause in full.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A checkpoint is damaged, incomplete or at odds with itself.
    #[error("{}: {problem}", path.display())]
    Checkpoint {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A model asks for something that is not implemented.
    #[error("{0}")]
    Unsupported(String),
    /// The operands of an operation do not fit together.
    #[error("{operand} is {found}, but must be {expected}")]
    Shape {
        /// Which size is wrong.
        operand: String,
        /// The size that it has.
        found: usize,
        /// The size that would fit.
        expected: usize,
    },
    /// A value given by the caller is out of range or malformed.
    #[error("{0}")]
    Input(String),
    /// A device is missing, lost or failed.
    #[error("{device}: {problem}")]
    Device {
        /// The device's name.
        device: String,
        /// What happened, and what to do.
        problem: String,
    },
    /// A device has too little memory.
    #[error("{device} is out of memory: {problem}")]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// What did not fit, and what to do.
        problem: String,
    },
}

/// Fails with [`Error::Shape`] unless `found` is `expected`.
pub(crate) fn expect_size(operand: &str, found: usize, expected: usize) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Shape {
        operand: operand.into(),
        found,
        expected,
    })
}

/// Fails with [`Error::Input`], which quotes `rule`, unless the rule `holds`.
pub(crate) fn ensure(holds: bool, rule: impl fmt::Display) -> Result<()> {
    match holds {
        true => Ok(()),
        false => Err(Error::Input(rule.to_string())),
    }
}
