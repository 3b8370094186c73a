//! Sizes and times that the node relies on, with their reasons.

use std::time::Duration;

/// Ranks in one cluster. Each costs the coordinator a socket.
pub(crate) const MAX_RANKS: usize = 1024;

/// Compute threads of one rank.
pub(crate) const MAX_THREADS: usize = 1024;

/// Up to this many rows, waking a thread costs about as much as computing them.
pub(crate) const SMALL_ROWS: usize = 8;

/// From this many rows on, a group takes a batch in two halves, so that one travels while the other
/// is computed. With fewer, reading the weights twice costs more than that gains.
pub(crate) const HALVING_ROWS: usize = 192;

/// From this many rows on, bandwidth matters more than latency to a group's all-reduce.
pub(crate) const SCATTER_ROWS: usize = 16;

/// Rows of logits in one step, each as wide as the vocabulary.
pub(crate) const MAX_LOGIT_ROWS: usize = 128;

/// Batches in the pipeline at once. Up to this many stages can be kept busy.
pub(crate) const MAX_BATCHES_IN_FLIGHT: usize = 65;

/// Messages that may wait for one actor or one link. A peer that sends more breaks the protocol:
/// a batch has at most four messages from each rank outstanding, and a plan few shards a layer.
pub(crate) const MAILBOX_MESSAGES: usize = 8 * MAX_RANKS;

/// Weights are read and sent in bands of this size, so that few are in flight at once.
pub(crate) const BAND_BYTES: usize = 2 << 20;

/// How long a rank may be silent. QUIC notices within 1.2 times this, which is under 2 s.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_millis(1500);

/// The shortest timeout that leaves a busy rank time to show its progress.
pub(crate) const MIN_TIMEOUT: Duration = Duration::from_millis(200);

/// The longest timeout that a rank's end of a link allows.
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(600);

/// A rank sends this many heartbeats in each timeout, unless its device hangs.
pub(crate) const HEARTBEATS_PER_TIMEOUT: u32 = 4;

/// A rank whose network lives is given up after this many timeouts without a heartbeat.
pub(crate) const STALL_TIMEOUTS: u32 = 3;

const _: () = assert!(BAND_BYTES <= partita_transport::MAX_PAYLOAD_BYTES);
const _: () = assert!(4 * MAX_BATCHES_IN_FLIGHT < MAILBOX_MESSAGES);
