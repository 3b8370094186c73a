//! Where the time went.

use std::{io, ops::Range, time::Duration};

use partita_engine::{Lap, Processor, Tally};
use serde::Serialize;
use serde_json::{Value, json};

/// What ran where, why and for how long, since [`Coordinator::record`](crate::Coordinator::record).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Explanation {
    /// By rank, then by family.
    pub placement: Vec<Placement>,
    /// For each rank behind a link.
    pub waits: Vec<Wait>,
    /// For each rank. They are empty unless a timeline was asked for.
    pub timelines: Vec<Timeline>,
}

/// The calls of one family that one rank placed alike.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// The rank's name. The decoder's work is under the coordinator's own rank, or `coordinator`.
    pub rank: String,
    /// The family, its place, and its times.
    #[serde(flatten)]
    pub tally: Tally,
}

/// How long the coordinator stood idle for a rank's answers: for the network, and for as much of
/// the rank's work as its own did not hide.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Wait {
    /// The rank's name.
    pub rank: String,
    /// In all.
    pub seconds: f64,
}

/// One rank's calls on the coordinator's clock, which is off by at most half a round trip.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timeline {
    /// The rank's name.
    pub rank: String,
    /// Each call.
    pub laps: Vec<Lap>,
    /// When the coordinator waited for it.
    pub awaited: Vec<Range<Duration>>,
}

/// The tracks of each rank in a trace.
const TRACKS: [&str; 3] = ["CPU", "GPU", "awaited"];

impl Explanation {
    /// Writes the timelines in the Trace Event format, which Perfetto and Chrome open.
    pub fn write_trace(&self, mut out: impl io::Write) -> io::Result<()> {
        let events = self
            .timelines
            .iter()
            .zip(1..)
            .flat_map(|(timeline, id)| timeline.events(id));
        out.write_all(br#"{"traceEvents":["#)?;
        for (index, event) in events.enumerate() {
            writeln!(out, "{}{event}", if index == 0 { "" } else { "," })?;
        }
        out.write_all(b"]}\n").and_then(|()| out.flush())
    }
}

impl Timeline {
    fn events(&self, process: usize) -> impl Iterator<Item = Value> {
        let thread = move |track: usize| process * TRACKS.len() + track;
        let label = move |what: &str, track: usize, name: &str| json!({"ph": "M", "name": what, "pid": process, "tid": thread(track), "args": {"name": name}});
        let span = move |name: Value,
                         track: usize,
                         start: Duration,
                         duration: Duration,
                         args: Value| {
            let [ts, dur] = [start, duration].map(|time| time.as_nanos() as f64 / 1e3);
            json!({"ph": "X", "name": name, "pid": process, "tid": thread(track), "ts": ts, "dur": dur, "args": args})
        };
        let tracks = (0..)
            .zip(TRACKS)
            .map(move |(track, name)| label("thread_name", track, name));
        let laps = self.laps.iter().map(move |lap| {
            let track = lap.device == Processor::Gpu;
            let args = json!({"rows": lap.rows, "reason": lap.reason});
            span(
                json!(lap.family),
                track.into(),
                lap.start,
                lap.duration,
                args,
            )
        });
        let waits = self.awaited.iter();
        let waits =
            waits.map(move |it| span("wait".into(), 2, it.start, it.end - it.start, json!({})));
        [label("process_name", 0, &format!("rank {}", self.rank))]
            .into_iter()
            .chain(tracks)
            .chain(laps)
            .chain(waits)
    }
}
