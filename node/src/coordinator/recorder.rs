//! Having every rank keep a trace, and collecting them.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use partita_engine::{Recording, Trace};
use tokio::time::Instant;

use crate::{
    Explanation, Placement, Timeline, Wait, group::Home, protocol::Address, rank::RankHandle,
};

/// What the coordinator's devices are called where they serve no rank.
const COORDINATOR: &str = "coordinator";

pub(super) struct Recorder {
    began: Instant,
    ranks: Vec<Recorded>,
}

/// A rank other than the coordinator's own.
struct Recorded {
    handle: Weak<RankHandle>,
    /// How much later its trace began.
    delay: Duration,
    /// The time that it had been waited for by then.
    waited: Duration,
}

impl Recorded {
    async fn fetch(&self) -> Option<(Address, Trace)> {
        let handle = self.handle.upgrade()?;
        Some((handle.address(), handle.trace().await.ok()?))
    }
}

impl Recorder {
    /// Starts on the coordinator and on `ranks`.
    pub(super) async fn start(
        home: &Home,
        ranks: Vec<Arc<RankHandle>>,
        recording: Recording,
    ) -> Self {
        let (began, mut recorded) = (Instant::now(), Vec::new());
        home.rank().placer.record(recording);
        home.monitor.record_waits(recording == Recording::Timeline);
        // One at a time, since a rank's clock is set by the middle of its round trip.
        for rank in ranks
            .into_iter()
            .filter(|rank| rank.address() != home.address())
        {
            let asked = began.elapsed();
            if rank.record(recording).await.is_ok() {
                let delay = (asked + began.elapsed()) / 2;
                let waited = home.monitor.rank(rank.address()).wait_time;
                recorded.push(Recorded {
                    handle: Arc::downgrade(&rank),
                    delay,
                    waited,
                });
            }
        }
        Self {
            began,
            ranks: recorded,
        }
    }

    /// The traces of the coordinator and of the ranks that are still there.
    pub(super) async fn explain(&self, home: &Home) -> Explanation {
        let own = home
            .monitor
            .name(home.address())
            .unwrap_or_else(|| COORDINATOR.into());
        let mut explanation = Explanation::default();
        explanation.add(&own, home.rank().placer.trace(), Duration::ZERO);

        let waits = home.monitor.waits();
        let traces = join_all(self.ranks.iter().map(Recorded::fetch)).await;
        for (recorded, fetched) in self.ranks.iter().zip(traces) {
            let Some((address, trace)) = fetched else {
                continue;
            };
            let rank = home.monitor.rank(address);
            let seconds = (rank.wait_time - recorded.waited).as_secs_f64();
            explanation.waits.push(Wait {
                rank: rank.name.clone(),
                seconds,
            });
            let waits = waits.iter().filter(|wait| wait.rank == address);
            let waits = waits.map(|wait| wait.time.start - self.began..wait.time.end - self.began);
            explanation.add(&rank.name, trace, recorded.delay).awaited = waits.collect();
        }
        explanation
    }
}

impl Explanation {
    fn add(
        &mut self,
        rank: &str,
        Trace { tallies, mut laps }: Trace,
        delay: Duration,
    ) -> &mut Timeline {
        self.placement
            .extend(tallies.into_iter().map(|tally| Placement {
                rank: rank.into(),
                tally,
            }));
        laps.iter_mut()
            .for_each(|lap| lap.start = lap.start.saturating_add(delay));
        self.timelines.push_mut(Timeline {
            rank: rank.into(),
            laps,
            awaited: Vec::new(),
        })
    }
}
