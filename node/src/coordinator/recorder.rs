//! Having every rank keep an account, and collecting them.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use partita_engine::{Recording, Trace};
use tokio::time::Instant;

use super::{Setup, table::Table};
use crate::{Explanation, Placement, Timeline, Wait, member::Member};

/// What the decoder is called where it has no rank beside it.
const DECODER: &str = "coordinator";

pub(super) struct Recorder {
    began: Instant,
    /// The other ranks, and how much later each began.
    ranks: Vec<(Weak<Member>, Duration)>,
    /// Each seat's waits before that.
    waited: Vec<Duration>,
}

impl Recorder {
    /// Starts on the coordinator and on the ranks that hold weights in `table`.
    pub(super) async fn start(setup: &Setup, table: &Table, recording: Recording) -> Self {
        let mut members: Vec<_> = table
            .stages
            .iter()
            .flatten()
            .map(|post| post.member())
            .collect();
        members.retain(|member| setup.seats[member.seat].connector.is_some());
        members.sort_by_key(|member| member.seat);
        members.dedup_by_key(|member| member.seat);
        let began = Instant::now();
        setup.home.placer.record(recording);
        setup.monitor.record_waits(recording == Recording::Timeline);
        let mut ranks = Vec::new();
        // One at a time, since a rank's clock is set by the middle of its round trip.
        for member in members {
            let asked = began.elapsed();
            if member.record(recording).await {
                ranks.push((Arc::downgrade(member), (asked + began.elapsed()) / 2));
            }
        }
        let waited = setup
            .monitor
            .status()
            .ranks
            .iter()
            .map(|rank| rank.wait_time)
            .collect();
        Self {
            began,
            ranks,
            waited,
        }
    }

    /// The accounts of the coordinator and of the ranks that are still there.
    pub(super) async fn explain(&self, setup: &Setup) -> Explanation {
        let own = setup.seats.iter().find(|seat| seat.connector.is_none());
        let own = own.map_or(DECODER, |seat| &seat.name);
        let mut explanation = Explanation::default();
        explanation.add(own, setup.home.placer.trace(), Duration::ZERO);

        let fetch = async |(member, delay): (Weak<Member>, Duration)| {
            let member = member.upgrade()?;
            Some((member.seat, member.trace().await?, delay))
        };
        let (status, waits) = (setup.monitor.status(), setup.monitor.waits());
        for (seat, account, delay) in join_all(self.ranks.iter().cloned().map(fetch))
            .await
            .into_iter()
            .flatten()
        {
            let (rank, waited) = (
                &setup.seats[seat].name,
                status.ranks[seat].wait_time - self.waited[seat],
            );
            explanation.waits.push(Wait {
                rank: rank.clone(),
                seconds: waited.as_secs_f64(),
            });
            let waits = waits.iter().filter(|wait| wait.seat == seat);
            let waits = waits
                .map(|wait| wait.start - self.began..wait.end - self.began)
                .collect();
            explanation.add(rank, account, delay).awaited = waits;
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
