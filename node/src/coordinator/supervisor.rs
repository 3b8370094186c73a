//! One seat's story: its rank is reached, serves, is lost, and is reached again.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use tokio::{
    sync::{Mutex, mpsc},
    time::{Instant, sleep},
};

use super::{Connection, Setup};
use crate::{Event, RankState, Result, member::Member, planner::Speed};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

/// Each loss stalls every request, so a rank that is lost this often within [`MEMORY`] is left out.
const MAX_LOSSES: usize = 4;
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(super) enum Presence {
    Present(Arc<Member>, Option<Speed>),
    Absent(String),
}

pub(super) struct Supervisor {
    pub seat: usize,
    pub setup: Arc<Setup>,
    pub measure: bool,
    /// Links are timed one at a time, since they share the coordinator's port.
    pub port: Arc<Mutex<()>>,
    pub changes: mpsc::UnboundedSender<(usize, Presence)>,
}

impl Supervisor {
    pub(super) async fn run(self) {
        let (rank, monitor) = (&self.setup.seats[self.seat].name, &self.setup.monitor);
        let (mut speed, mut losses, mut retry) = (None, VecDeque::new(), None);
        loop {
            match self.reach(&mut speed).await {
                Ok((member, ended)) => {
                    let cause = self.serve(member, speed, ended).await;
                    monitor.update(|status| status.failovers += 1);
                    monitor.announce(Event::RankLost {
                        rank: rank.clone(),
                        cause,
                    });
                    losses.retain(|loss: &Instant| loss.elapsed() < MEMORY);
                    losses.push_back(Instant::now());
                    if losses.len() >= MAX_LOSSES || self.setup.seats[self.seat].connector.is_none()
                    {
                        monitor.update(|status| status.ranks[self.seat].state = RankState::LeftOut);
                        return monitor.announce(Event::RankLeftOut { rank: rank.clone() });
                    }
                    retry = Some(FIRST_RETRY * (1 << (losses.len() - 1)));
                }
                Err(cause) => {
                    let cause = cause.to_string();
                    if retry.is_none() {
                        self.leave(&cause);
                        monitor.announce(Event::RankUnreachable {
                            rank: rank.clone(),
                            cause,
                        });
                    } else {
                        tracing::debug!("rank {rank} is still absent: {cause}");
                    }
                    retry = Some(retry.map_or(FIRST_RETRY, |last| LONGEST_RETRY.min(2 * last)));
                }
            }
            sleep(retry.unwrap_or_default()).await;
        }
    }

    /// A seat is measured once, so that a rank that returns gets the shard that it has cached.
    async fn reach(
        &self,
        speed: &mut Option<Speed>,
    ) -> Result<(Arc<Member>, BoxFuture<'static, String>)> {
        let seat = &self.setup.seats[self.seat];
        let (member, ended) = match &seat.connector {
            None => (
                Member::own(self.seat, self.setup.home.clone()),
                std::future::pending().boxed(),
            ),
            Some(connector) => {
                let Connection { link, ended } = connector.connect(seat.patience).await?;
                (Member::remote(self.seat, link, seat.patience).await?, ended)
            }
        };
        if self.measure && speed.is_none() {
            let devices = member.measure(self.setup.workload.typical_format()).await?;
            let _port = self.port.lock().await;
            *speed = Some(Speed {
                devices,
                link: member.measure_link().await?,
            });
        }
        Ok((Arc::new(member), ended))
    }

    /// Waits for the member's loss, and says why it came.
    async fn serve(
        &self,
        member: Arc<Member>,
        speed: Option<Speed>,
        ended: BoxFuture<'static, String>,
    ) -> String {
        let Setup { monitor, seats, .. } = &*self.setup;
        monitor.update(|status| {
            let rank = &mut status.ranks[self.seat];
            (rank.state, rank.problem) = (RankState::Present, None);
            rank.device.clone_from(&member.info.device);
        });
        monitor.announce(Event::RankJoined {
            rank: seats[self.seat].name.clone(),
        });
        let _ = self
            .changes
            .send((self.seat, Presence::Present(member.clone(), speed)));
        let cause = tokio::select! {
            biased;
            cause = ended => cause,
            cause = member.lost() => cause,
        };
        member.lose(&cause);
        self.leave(&cause);
        cause
    }

    fn leave(&self, cause: &str) {
        self.setup.monitor.update(|status| {
            let rank = &mut status.ranks[self.seat];
            (rank.state, rank.problem) = (RankState::Absent, Some(cause.into()));
            rank.shard_bytes = 0;
        });
        let _ = self
            .changes
            .send((self.seat, Presence::Absent(cause.into())));
    }
}
