//! Sizes and times that the node relies on, with their reasons.

use std::time::Duration;

/// Ranks in one cluster. Each costs the coordinator a socket and a copy of every row.
pub(crate) const MAX_RANKS: usize = 1024;

/// Compute threads of one rank.
pub(crate) const MAX_THREADS: usize = 1024;

/// Up to this many rows, waking a thread costs about as much as computing them.
pub(crate) const SMALL_ROWS: usize = 8;

/// Rows of logits in one step, each as wide as the vocabulary.
pub(crate) const MAX_LOGIT_ROWS: usize = 128;

/// Weights are read and sent in bands of this size, so that few are in flight at once.
pub(crate) const BAND_BYTES: usize = 2 << 20;

/// How long a rank may be silent. QUIC notices within 1.2 times this, which is under 2 s.
pub(crate) const DEFAULT_PATIENCE: Duration = Duration::from_millis(1500);

/// A rank whose network lives is given this many times its patience to show progress.
pub(crate) const STALL_FACTOR: u32 = 3;

/// The least patience that leaves a busy rank time to show its progress.
pub(crate) const MIN_PATIENCE: Duration = Duration::from_millis(200);

/// How often a rank with a long computation in hand says that it is advancing.
pub(crate) const PULSE: Duration = Duration::from_millis(200);

const _: () = assert!(2 * PULSE.as_millis() < STALL_FACTOR as u128 * MIN_PATIENCE.as_millis());
const _: () = assert!(BAND_BYTES <= partita_transport::MAX_PAYLOAD_BYTES);
