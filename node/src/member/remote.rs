//! The coordinator's side of a rank's work channel.

use std::{collections::VecDeque, convert::Infallible, sync::Mutex, time::Duration};

use partita_transport::{FrameReader, FrameWriter, Link};
use tokio::sync::{mpsc, oneshot};

use super::Loss;
use crate::{
    Error, Result, limits::STALL_FACTOR, protocol::*, rank::Computed, runtime::Task as Running,
};

pub(super) struct Remote {
    pub link: Link,
    outbox: mpsc::UnboundedSender<Outgoing>,
    _conversation: Running,
}

enum Outgoing {
    Compute(Awaited),
    Release(HoldingId),
}

/// An order whose report is due. Dropping it tells the exchange that the rank is lost.
struct Awaited {
    ticket: Ticket,
    work: Work,
    width: usize,
    reply: oneshot::Sender<Computed>,
}

/// Oldest first, which is the order of the reports.
#[derive(Default)]
struct Due(Mutex<VecDeque<Awaited>>);

impl Due {
    fn with<T>(&self, act: impl FnOnce(&mut VecDeque<Awaited>) -> T) -> T {
        act(&mut self
            .0
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner()))
    }
}

impl Remote {
    pub(super) async fn greet(
        link: Link,
        patience: Duration,
        loss: Loss,
    ) -> Result<(Self, RankInfo)> {
        let stall = patience * STALL_FACTOR;
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&Purpose::Work, &[]).await?;
        let greeting = tokio::time::timeout(stall, reader.expect()).await;
        let occupied = |_| Error::Rank("its device has not finished an earlier computation".into());
        let info = greeting.map_err(occupied)??.0;

        let (outbox, mut outgoing) = mpsc::unbounded_channel();
        let watched = link.clone();
        let conversation = Running::spawn(async move {
            let due = Due::default();
            let Err(cause) = tokio::select! {
                biased;
                failed = send(writer, &mut outgoing, &due) => failed,
                failed = receive(reader, &due) => failed,
                failed = watch_progress(&watched, stall, &due) => failed,
                cause = loss.wait() => Err(Error::Rank(cause)),
            };
            loss.record(&cause);
            watched.close(&cause.to_string());
        });
        Ok((
            Self {
                link,
                outbox,
                _conversation: conversation,
            },
            info,
        ))
    }

    pub(super) fn start(
        &self,
        ticket: Ticket,
        work: Work,
        width: usize,
    ) -> oneshot::Receiver<Computed> {
        let (reply, computed) = oneshot::channel();
        let _ = self.outbox.send(Outgoing::Compute(Awaited {
            ticket,
            work,
            width,
            reply,
        }));
        computed
    }

    pub(super) fn release(&self, id: HoldingId) {
        let _ = self.outbox.send(Outgoing::Release(id));
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.link.close("the job is over");
    }
}

async fn send(
    mut writer: FrameWriter,
    outgoing: &mut mpsc::UnboundedReceiver<Outgoing>,
    due: &Due,
) -> Result<Infallible> {
    loop {
        let (order, payload) = match outgoing.recv().await.ok_or(Error::Stopped)? {
            Outgoing::Release(id) => (Order::Release(id), Vec::new()),
            Outgoing::Compute(awaited) => {
                let frame = awaited.work.clone().encode(awaited.ticket);
                due.with(|due| due.push_back(awaited));
                frame
            }
        };
        writer.send(&order, &payload).await?;
    }
}

async fn receive(mut reader: FrameReader, due: &Due) -> Result<Infallible> {
    loop {
        let (
            Report::Computed {
                ticket,
                nanoseconds,
            },
            payload,
        ) = reader.expect().await?
        else {
            continue;
        };
        let Awaited {
            work, width, reply, ..
        } = (due.with(VecDeque::pop_front))
            .filter(|awaited| awaited.ticket == ticket)
            .ok_or_else(|| malformed(format!("it answers {ticket:?}, which is not due")))?;
        let answer = Answer::decode(&work, width, &payload)?;
        // Nobody listens if the exchange's step has failed.
        let _ = reply.send(Computed {
            answer,
            time: Duration::from_nanos(nanoseconds),
        });
    }
}

/// Fails when a report is due and, for all of `stall`, not a byte of rows, answers or pulses moves.
async fn watch_progress(link: &Link, stall: Duration, due: &Due) -> Result<Infallible> {
    const LOOKS: u32 = 6;
    let (mut activity, mut still) = (0, 0);
    while still < LOOKS {
        tokio::time::sleep(stall / LOOKS).await;
        let moved = std::mem::replace(&mut activity, link.activity()) != activity;
        still = if moved || due.with(|due| due.is_empty()) {
            0
        } else {
            still + 1
        };
    }
    Err(Error::Rank(format!(
        "its network lives, but its computation has hung for {stall:.1?}"
    )))
}
