//! The trace of what ran where, why, and for how long.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{DecisionReason, Processor, ProviderOperationFamily, decide::Decision};
use crate::device::DataflowPolicy;

/// How much is written down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Recording {
    /// Nothing.
    #[default]
    Off,
    /// Sums for each kind of call.
    Totals,
    /// Those, and each of the first 200,000 calls.
    Timeline,
}

/// What one machine's devices have done since recording began.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// In order of family.
    pub tallies: Vec<Tally>,
    /// In order of their ends.
    pub laps: Vec<Lap>,
}

impl Trace {
    /// About a thousand tokens of a large model, and as much as a trace viewer likes to open.
    pub const MAX_LAPS: usize = 200_000;
}

/// The calls of one family that were placed alike.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    /// What they did.
    pub family: ProviderOperationFamily,
    /// Where.
    pub device: Processor,
    /// How.
    pub dataflow: DataflowPolicy,
    /// Why there.
    pub reason: DecisionReason,
    /// How many there were.
    pub calls: u64,
    /// What the profile expected them to take, if it knew each time.
    pub predicted_seconds: Option<f64>,
    /// What they took.
    pub measured_seconds: f64,
}

/// One call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lap {
    /// What it did.
    pub family: ProviderOperationFamily,
    /// Where.
    pub device: Processor,
    /// Why there.
    pub reason: DecisionReason,
    /// On how many rows.
    pub rows: usize,
    /// From the start of the recording.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
}

/// A call as it is handed in.
pub(super) struct Entry {
    pub family: ProviderOperationFamily,
    pub decision: Decision,
    pub rows: usize,
    pub predicted: Option<f64>,
    pub start: Instant,
    pub duration: Duration,
}

pub(super) struct Tracer {
    began: Instant,
    tallies: BTreeMap<(ProviderOperationFamily, Decision), Tally>,
    /// `None` unless a timeline is wanted.
    laps: Option<Vec<Lap>>,
}

impl Tracer {
    pub(super) fn open(recording: Recording) -> Option<Self> {
        let laps = (recording == Recording::Timeline).then(Vec::new);
        (recording != Recording::Off).then(|| Self {
            began: Instant::now(),
            tallies: BTreeMap::new(),
            laps,
        })
    }

    pub(super) fn enter(&mut self, entry: Entry) {
        let Entry {
            family,
            decision,
            rows,
            predicted,
            start,
            duration,
        } = entry;
        let Decision {
            processor: device,
            dataflow,
            reason,
        } = decision;
        let tally = self.tallies.entry((family, decision)).or_insert(Tally {
            family,
            device,
            dataflow,
            reason,
            calls: 0,
            predicted_seconds: Some(0.0),
            measured_seconds: 0.0,
        });
        tally.calls += 1;
        tally.predicted_seconds = tally.predicted_seconds.zip(predicted).map(|(a, b)| a + b);
        tally.measured_seconds += duration.as_secs_f64();
        if let Some(laps) = self
            .laps
            .as_mut()
            .filter(|laps| laps.len() < Trace::MAX_LAPS)
        {
            let start = start.saturating_duration_since(self.began);
            laps.push(Lap {
                family,
                device,
                reason,
                rows,
                start,
                duration,
            });
        }
    }

    pub(super) fn trace(&self) -> Trace {
        let tallies = self.tallies.values().cloned().collect();
        Trace {
            tallies,
            laps: self.laps.clone().unwrap_or_default(),
        }
    }
}
