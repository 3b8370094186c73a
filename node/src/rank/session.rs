//! A rank's side of one link. The shard lives exactly as long as the link does.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use futures::future::OptionFuture;
use kameo::actor::ActorRef;
use partita_engine::{Offload, Recording, Trace};
use partita_transport::{FrameReader, FrameWriter, Link};
use tokio::task::JoinSet;
use tracing::Instrument;

use super::{Compute, Computed, Disk, Rank, RankActor, Release};
use crate::{
    Error, Result,
    limits::{PULSE, SMALL_ROWS},
    protocol::*,
};

/// Serves `link` until it ends or its peer breaks the protocol, and says why it stopped.
pub(super) async fn run(link: &Link, rank: Rank) -> Error {
    rank.placer.record(Recording::Off);
    let actor = RankActor::start(rank.clone());
    let mut channels = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(served) = channels.join_next() => match served {
                Ok(Ok(())) => {}
                Ok(Err(cause)) => return cause,
                Err(panic) => return Error::Internal(panic.to_string()),
            },
            accepted = link.accept() => match accepted {
                Ok((writer, reader)) => {
                    let channel = Channel { writer, reader, actor: actor.clone(), rank: rank.clone() };
                    channels.spawn(channel.serve_or_close(link.clone()));
                }
                Err(cause) => return cause.into(),
            },
        }
    }
}

struct Channel {
    writer: FrameWriter,
    reader: FrameReader,
    actor: ActorRef<RankActor>,
    rank: Rank,
}

impl Channel {
    /// The link is closed while the channel still lives, or the peer would see it end without a cause.
    async fn serve_or_close(mut self, link: Link) -> Result<()> {
        self.serve()
            .await
            .inspect_err(|cause| link.close(&cause.to_string()))
    }

    async fn serve(&mut self) -> Result<()> {
        match self.reader.expect().await?.0 {
            Purpose::Work => self.work().await,
            Purpose::Load {
                id,
                layout,
                spill,
                key,
            } => {
                let loaded = self.load(id, layout, spill, key).await;
                let outcome =
                    loaded.map_or_else(|e| Loading::Failed(e.to_string()), |()| Loading::Loaded);
                // A coordinator that could not read its checkpoint has stopped listening.
                let _ = self.writer.send(&outcome, &[]).await;
                Ok(())
            }
            Purpose::Measure(format) => {
                let cost: Measured = self.rank.measure(format).await.map_err(|e| e.to_string());
                Ok(self.writer.send(&cost, &[]).await?)
            }
            Purpose::Record(recording) => {
                self.rank.placer.record(recording);
                Ok(self.writer.send(&(), &[]).await?)
            }
            Purpose::Trace => {
                let Trace { tallies, laps } = self.rank.placer.trace();
                self.writer.send(&tallies, &[]).await?;
                for laps in laps.chunks(LAPS_PER_FRAME).chain([&[][..]]) {
                    self.writer.send(&laps, &[]).await?;
                }
                Ok(())
            }
            Purpose::Echo => loop {
                self.writer.send(&(), &[]).await?;
                if self.reader.receive::<()>().await?.is_none() {
                    return Ok(());
                }
            },
        }
    }

    async fn work(&mut self) -> Result<()> {
        // A device that still hangs on an earlier link's work would stall every request again.
        self.rank.compute(0, || Ok(())).await?;
        self.writer.send(&self.rank.info, &[]).await?;
        while let Some((order, payload)) = self.reader.receive().await? {
            match order {
                Order::Release(id) => {
                    self.actor
                        .tell(Release(id))
                        .await
                        .map_err(|_| Error::Stopped)?;
                }
                Order::Compute {
                    ticket,
                    width,
                    rows,
                    task,
                } => {
                    let work = Work::decode(width, rows, task, &payload)?;
                    let precision = work.precision();
                    let span = tracing::debug_span!("exchange", id = ticket.exchange, rows);
                    let Computed { answer, time } = self.compute(work).instrument(span).await?;
                    let report = Report::Computed {
                        ticket,
                        nanoseconds: time.as_nanos() as u64,
                    };
                    self.writer
                        .send(&report, &[answer.encode(precision)])
                        .await?;
                    if rows <= SMALL_ROWS {
                        self.rank.executor.expect_packet();
                    }
                }
            }
        }
        Ok(())
    }

    /// Pulses only while the device advances, so that the coordinator can tell busy from hung.
    async fn compute(&mut self, work: Work) -> Result<Computed> {
        let Self {
            actor,
            rank,
            writer,
            ..
        } = self;
        let mut computed = pin!(actor.ask(Compute(work)).send());
        let mut progress = rank.executor.progress(&rank.placer);
        loop {
            if let Ok(computed) = tokio::time::timeout(PULSE, &mut computed).await {
                return Ok(computed?);
            }
            let before = std::mem::replace(&mut progress, rank.executor.progress(&rank.placer));
            if progress != before {
                writer.send(&Report::Pulse, &[]).await?;
            }
        }
    }

    async fn load(
        &mut self,
        id: HoldingId,
        layout: Layout,
        spill: Offload,
        key: Option<ShardKey>,
    ) -> Result<()> {
        let lengths = layout.lengths();
        let total = lengths
            .iter()
            .fold(0usize, |total, &length| total.saturating_add(length));
        let gpu = self
            .rank
            .info
            .gpu
            .as_ref()
            .map(|gpu| gpu.memory)
            .filter(|&bytes| bytes < u64::MAX);
        if total as u64 / 2 > self.rank.info.memory.saturating_add(gpu.unwrap_or(0)) {
            return Err(malformed(format!(
                "it offers {total} bytes, far more than there is room for"
            )));
        }
        let cache = self.rank.disk.clone().zip(key);
        let cached = match cache.clone() {
            Some((disk, key)) => {
                self.rank
                    .executor
                    .aside(move || Ok(disk.read(&key, total)))
                    .await?
            }
            None => None,
        };
        let (matrices, keeping) = match cached {
            Some(mut joined) => (
                lengths
                    .iter()
                    .map(|&length| joined.split_to(length))
                    .collect(),
                None,
            ),
            None => {
                let matrices = self.receive_matrices(&lengths).await?;
                let parts = matrices.clone();
                let keep = |(disk, key): (Arc<dyn Disk>, _)| {
                    self.rank
                        .executor
                        .run_aside(Box::new(move || disk.write(&key, &parts)))
                };
                (matrices, cache.map(keep))
            }
        };
        let loading = RankActor::load(
            &self.actor,
            &self.rank,
            id,
            (layout.assemble(matrices)?, spill),
        );
        tokio::join!(loading, OptionFuture::from(keeping))
            .0
            .map(drop)
    }

    async fn receive_matrices(&mut self, lengths: &[usize]) -> Result<Vec<Bytes>> {
        self.writer.send(&Loading::Send, &[]).await?;
        let mut matrices = Vec::new();
        for &length in lengths {
            let mut matrix = Vec::new();
            while matrix.len() < length {
                let ((), band) = self.reader.expect().await?;
                if matrix.is_empty() {
                    matrix = band.into();
                } else {
                    matrix.reserve_exact(length - matrix.len());
                    matrix.extend_from_slice(&band);
                }
            }
            matrices.push(matrix.into());
        }
        Ok(matrices)
    }
}
