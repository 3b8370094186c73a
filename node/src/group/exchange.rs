//! One round trip: rows go out to the ranks that hold a block's experts or the output head, and
//! their answers come back.

use std::{ops::Range, sync::Arc, time::Duration};

use partita_engine::{Partial, Route, Routes, Rows};
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    Result,
    limits::SMALL_ROWS,
    mesh::Port,
    monitor::Monitor,
    protocol::{Address, Holder, Mail, Precision, RankWork, ShardId, Tag, Tensor, Work},
    rank::{Rank, side_by_side},
};

/// One rank's way to the others, in one epoch.
#[derive(Clone)]
pub(crate) struct Exchanger {
    pub rank: Rank,
    pub port: Port,
    /// Present on the coordinator, which counts its waits.
    pub monitor: Option<Arc<Monitor>>,
}

/// The rows of the output head that one shard has.
pub(crate) struct HeadPart {
    pub rank: Address,
    pub shard: ShardId,
    pub tokens: Range<usize>,
}

/// What each rank has done for one batch.
#[derive(Default)]
pub(crate) struct WorkLog(pub Vec<RankWork>);

impl WorkLog {
    pub(crate) fn add(&mut self, rank: Address, exchanges: u64, time: Duration) {
        match self.0.iter_mut().find(|work| work.rank == rank) {
            Some(work) => {
                work.exchanges = work.exchanges.saturating_add(exchanges);
                work.time = work.time.saturating_add(time);
            }
            None => self.0.push(RankWork {
                rank,
                exchanges,
                time,
            }),
        }
    }

    pub(crate) fn time_of(&self, rank: Address) -> Duration {
        self.0
            .iter()
            .find(|work| work.rank == rank)
            .map_or(Duration::ZERO, |work| work.time)
    }

    pub(crate) fn merge(&mut self, other: Self) {
        other
            .0
            .into_iter()
            .for_each(|work| self.add(work.rank, work.exchanges, work.time));
    }
}

impl Exchanger {
    /// Waits for mail about `rows` rows, and reads it with `open`, which checks it.
    pub(crate) async fn receive<T>(
        &self,
        from: Address,
        tag: Tag,
        rows: usize,
        open: impl FnOnce(Mail) -> Result<T>,
    ) -> Result<T> {
        if from == self.port.address {
            return self.port.receive(from, tag, open).await;
        }
        if rows <= SMALL_ROWS {
            self.rank.executor.expect_packet();
        }
        let start = Instant::now();
        let value = self.port.receive(from, tag, open).await;
        if let Some(monitor) = &self.monitor
            && let Some(idle) = self.rank.idle_since(start)
        {
            monitor.waited(from, idle);
        }
        value
    }

    /// As [`Exchanger::receive`], for something that its sender has computed.
    pub(super) async fn receive_work<T>(
        &self,
        from: Address,
        tag: Tag,
        rows: usize,
        log: &mut WorkLog,
        open: impl FnOnce(Mail) -> Result<T>,
    ) -> Result<T> {
        let counted = |mail: Mail| {
            log.add(from, 1, mail.time());
            open(mail)
        };
        let span = tracing::debug_span!("exchange", from, ?tag);
        self.receive(from, tag, rows, counted)
            .instrument(span)
            .await
    }

    /// Sends each of `holders` the rows that are routed to its experts. Gives the partials in the
    /// holders' order, each as long as `rows`.
    pub(crate) async fn partials(
        &self,
        holders: &[Holder],
        rows: &Arc<Rows>,
        routes: &Arc<Routes>,
        precision: Precision,
        log: &mut WorkLog,
    ) -> Result<Vec<Partial>> {
        let mut requests = Vec::new();
        for holder in holders {
            let routed = rows_routed_to(holder, routes);
            let (rows, routes) = match routed.len() {
                0 => continue,
                all if all == rows.count() => (rows.clone(), routes.clone()),
                _ => (rows.select(&routed).into(), routes.select(&routed).into()),
            };
            let (rows, routes) = (Tensor::new(rows, precision), Tensor::new(routes, precision));
            let tag = self.port.request(
                holder.rank,
                Work::Partial {
                    shards: holder.shards.clone(),
                    rows,
                    routes,
                },
            )?;
            requests.push((holder.rank, tag, routed));
        }
        let mut partials = Vec::with_capacity(requests.len());
        for (rank, tag, routed) in requests {
            let open = |mail: Mail| mail.into_partial(routed.len(), rows.width());
            let partial = self
                .receive_work(rank, tag, routed.len(), log, open)
                .await?;
            partials.push(if routed.len() == rows.count() {
                partial
            } else {
                partial.scatter(&routed, rows.count())?
            });
        }
        Ok(partials)
    }

    /// Has each part of the output head compute its tokens' logits, and joins them.
    pub(crate) async fn logits(
        &self,
        head: &[HeadPart],
        rows: Rows,
        log: &mut WorkLog,
    ) -> Result<Rows> {
        let (count, rows) = (rows.count(), Tensor::new(rows, Precision::Full));
        let request = |part: &HeadPart| {
            self.port.request(
                part.rank,
                Work::Logits {
                    head: part.shard,
                    rows: rows.clone(),
                },
            )
        };
        let tags = head.iter().map(request).collect::<Result<Vec<_>>>()?;
        let mut parts = Vec::new();
        for (part, tag) in head.iter().zip(tags) {
            let open = |mail: Mail| mail.into_rows(count, part.tokens.len());
            parts.push(self.receive_work(part.rank, tag, count, log, open).await?);
        }
        side_by_side(parts)
    }
}

/// The rows that have a route to one of the holder's experts.
fn rows_routed_to(holder: &Holder, routes: &Routes) -> Vec<usize> {
    let is_held = |route: &Route| holder.experts.get(route.expert as usize) == Some(&true);
    routes
        .iter()
        .enumerate()
        .filter(|(_, routes)| routes.iter().any(is_held))
        .map(|(row, _)| row)
        .collect()
}
