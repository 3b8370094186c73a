//! A rank's side of its link to a coordinator. Its weights live exactly as long as that link does.

use std::{sync::Arc, time::Duration};

use partita_engine::{Recording, Trace};
use partita_transport::{FrameReader, FrameWriter, Link};
use tokio::task::JoinSet;

use super::{
    Worker,
    peers::{Peers, echo},
};
use crate::{
    Error, Result,
    limits::{HEARTBEATS_PER_TIMEOUT, MAX_TIMEOUT, MIN_TIMEOUT},
    mesh::{Connection, Port},
    protocol::{Hello, Leaving, Loading, Message, Purpose, SPANS_PER_FRAME, malformed},
    rank::{Loader, Notice, Rank},
};

/// Serves the coordinator until its link ends or it breaks the protocol, and says why it stopped.
pub(super) async fn run(
    mut connection: Connection,
    hello: Hello,
    rank: Rank,
    port: Port,
    peers: Arc<Peers>,
) -> Error {
    let link = connection.link.clone();
    if !hello.only_measures {
        rank.placer.record(Recording::Off);
    }
    let mut worker = Worker::start(rank.clone(), port.clone(), hello.first_shard, None);
    let greeted = tokio::select! {
        biased;
        cause = link.closed() => Err(cause.into()),
        greeted = greet(&mut connection, &hello, &rank) => greeted,
    };
    if let Err(cause) = greeted {
        link.close(&cause.to_string());
        return cause;
    }
    let mut carrying = Box::pin(port.mesh.connect(hello.coordinator, connection));
    let mut calls = Box::pin(serve_calls(&link, worker.loader.clone(), peers));
    let cause = tokio::select! {
        biased;
        cause = &mut carrying => cause,
        cause = &mut calls => cause,
        Some(Notice::ShardFailed(cause) | Notice::StageFailed(_, cause)) = worker.notices.recv() => cause,
        cause = send_heartbeats(&rank, &port, hello.timeout) => cause,
    };
    // The channels still live, or the coordinator would see them end without a cause.
    link.close(&cause.to_string());
    cause
}

async fn greet(connection: &mut Connection, hello: &Hello, rank: &Rank) -> Result<()> {
    if !(MIN_TIMEOUT..=MAX_TIMEOUT).contains(&hello.timeout) || hello.address == hello.coordinator {
        return Err(malformed(format!("its greeting makes no sense: {hello:?}")));
    }
    // A device that still hangs on an earlier link's work would stall every request again.
    rank.compute(0, || Ok(())).await?;
    Ok(connection.writer.send(&rank.info, &[]).await?)
}

/// Asks the coordinator to move this rank's work elsewhere. It ends the link when that is done.
pub(super) async fn ask_to_leave(link: &Link) -> Result<()> {
    let (mut writer, _reader) = link.open().await?;
    Ok(writer.send(&Leaving, &[]).await?)
}

/// Beats only while the device is idle or advances, so that the coordinator can tell busy from hung.
async fn send_heartbeats(rank: &Rank, port: &Port, timeout: Duration) -> Error {
    let mut before = None;
    loop {
        tokio::time::sleep(timeout / HEARTBEATS_PER_TIMEOUT).await;
        let progress = rank.progress();
        if (progress.is_none() || progress != before)
            && let Err(cause) = port.send(port.mesh.coordinator(), Message::Heartbeat)
        {
            return cause;
        }
        before = progress;
    }
}

/// Answers each further channel that the coordinator opens.
async fn serve_calls(link: &Link, loader: Loader, peers: Arc<Peers>) -> Error {
    let mut calls = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(served) = calls.join_next() => match served {
                Ok(Ok(())) => {}
                Ok(Err(cause)) => return cause,
                Err(panic) => return Error::Internal(panic.to_string()),
            },
            accepted = link.accept() => match accepted {
                Ok((writer, reader)) => {
                    let call = Call { writer, reader, loader: loader.clone(), peers: peers.clone() };
                    calls.spawn(call.serve_or_close(link.clone()));
                }
                Err(cause) => return cause.into(),
            },
        }
    }
}

struct Call {
    writer: FrameWriter,
    reader: FrameReader,
    loader: Loader,
    peers: Arc<Peers>,
}

impl Call {
    async fn serve_or_close(mut self, link: Link) -> Result<()> {
        self.serve()
            .await
            .inspect_err(|cause| link.close(&cause.to_string()))
    }

    async fn serve(&mut self) -> Result<()> {
        let Self {
            writer,
            reader,
            loader,
            peers,
        } = self;
        match reader.expect().await?.0 {
            Purpose::Work(_) | Purpose::Peer { .. } => return Err(malformed("it greets twice")),
            Purpose::Load { id, offload } => {
                let loaded = loader.receive(writer, reader, id, offload).await;
                answer_load(writer, loaded).await;
            }
            Purpose::LoadBackbone { id, layers, site } => {
                let loaded = loader
                    .receive_backbone(writer, reader, id, layers, site)
                    .await;
                answer_load(writer, loaded).await;
            }
            Purpose::Measure(format) => {
                writer
                    .send(&in_words(loader.rank.measure(format).await), &[])
                    .await?
            }
            // The coordinator may have stopped waiting for this.
            Purpose::Connect(call) => {
                drop(writer.send(&in_words(peers.call(call).await), &[]).await)
            }
            Purpose::Dismiss(peer) => peers.dismiss(peer),
            Purpose::Echo => echo(writer, reader).await?,
            Purpose::Record(recording) => {
                loader.rank.placer.record(recording);
                writer.send(&(), &[]).await?;
            }
            Purpose::Trace => {
                let Trace { tallies, laps } = loader.rank.placer.trace();
                writer.send(&tallies, &[]).await?;
                for spans in laps.chunks(SPANS_PER_FRAME).chain([&[][..]]) {
                    writer.send(&spans, &[]).await?;
                }
            }
        }
        Ok(())
    }
}

async fn answer_load(writer: &mut FrameWriter, loaded: Result<()>) {
    let outcome = in_words(loaded).map_or_else(Loading::Failed, |()| Loading::Loaded);
    // A coordinator that could not read its checkpoint has stopped listening.
    let _ = writer.send(&outcome, &[]).await;
}

fn in_words<T>(outcome: Result<T>) -> Result<T, String> {
    outcome.map_err(|cause| cause.to_string())
}
