//! Carrying envelopes over a link, and timing one.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use partita_transport::{FrameReader, FrameWriter, Link};
use tokio::{
    sync::{SetOnce, mpsc},
    time::Instant,
};

use super::{Mesh, Route};
use crate::{
    Error, Result,
    limits::MAILBOX_MESSAGES,
    protocol::{Address, Envelope, LinkSpeed, Purpose, malformed},
};

/// Messages double in size until one takes this long, or reaches the size of a large prefill's.
const ENOUGH_TIME: Duration = Duration::from_millis(40);
const ENOUGH_BYTES: usize = 4 << 20;

/// The envelopes that wait for a link.
#[derive(Clone)]
pub(super) struct Outbox {
    pub link: Link,
    queue: mpsc::Sender<Envelope>,
    failure: Arc<SetOnce<Error>>,
}

impl Outbox {
    pub(super) fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    pub(super) fn push(&self, envelope: Envelope) {
        if let Err(mpsc::error::TrySendError::Full(_)) = self.queue.try_send(envelope) {
            self.fail(Error::Rank("it has stopped reading its messages".into()));
        }
    }

    pub(super) fn fail(&self, cause: Error) {
        let _ = self.failure.set(cause);
    }
}

/// The work channel of a link, after its greeting.
pub(crate) struct Connection {
    pub link: Link,
    pub writer: FrameWriter,
    pub reader: FrameReader,
}

impl Mesh {
    /// Routes the messages for `peer` over `connection` from now on. The future carries them both
    /// ways until the link fails, then closes it and says why.
    pub(crate) fn connect(
        self: &Arc<Self>,
        peer: Address,
        connection: Connection,
    ) -> impl Future<Output = Error> + use<> {
        let Connection {
            link,
            mut writer,
            mut reader,
        } = connection;
        let (queue, mut queued) = mpsc::channel(MAILBOX_MESSAGES);
        let failure = Arc::<SetOnce<Error>>::default();
        self.set_route(
            peer,
            Route::Link(Outbox {
                link: link.clone(),
                queue,
                failure: failure.clone(),
            }),
        );
        let mesh = self.clone();
        async move {
            let Err(cause) = tokio::select! {
                biased;
                cause = failure.wait() => Err(cause.clone()),
                failed = send(&mut writer, &mut queued) => failed,
                failed = mesh.receive(peer, &mut reader) => failed,
            };
            // The channel still lives, or the peer would see it end without a cause.
            link.close(&cause.to_string());
            cause
        }
    }

    async fn receive(&self, peer: Address, reader: &mut FrameReader) -> Result<Infallible> {
        loop {
            let (envelope, payload) = reader.expect::<Envelope>().await?;
            if envelope.from != peer && peer != self.coordinator {
                return Err(malformed("it writes in another rank's name"));
            }
            let relays = matches!(self.direct(self.coordinator), Some(Route::Local(_)));
            if !relays && !matches!(self.direct(envelope.to), Some(Route::Local(_))) {
                return Err(malformed("it is meant for another rank"));
            }
            self.send(envelope.with_payload(payload)?)?;
        }
    }
}

async fn send(
    writer: &mut FrameWriter,
    queued: &mut mpsc::Receiver<Envelope>,
) -> Result<Infallible> {
    loop {
        let replaced = || Error::Rank("another link has taken its place".into());
        let mut envelope = queued.recv().await.ok_or_else(replaced)?;
        let payload = envelope.payload();
        writer.send(&envelope, &payload).await?;
    }
}

/// Measures the round trip and the bandwidth of a link that this end has made.
pub(crate) async fn time_link(link: &Link) -> Result<LinkSpeed> {
    let (mut writer, mut reader) = link.open().await?;
    writer.send(&Purpose::Echo, &[]).await?;
    reader.expect::<()>().await?;
    let mut echo = async |bytes: usize| {
        let (payload, start) = (Bytes::from(vec![0; bytes]), Instant::now());
        writer.send(&(), &[payload]).await?;
        reader.expect::<()>().await?;
        Ok::<_, Error>(start.elapsed())
    };
    let mut trips = [Duration::ZERO; 7];
    for trip in &mut trips {
        *trip = echo(0).await?;
    }
    trips.sort();
    // A busy moment at either end only ever adds time.
    let round_trip = trips[trips.len() / 4];

    let (mut bytes, mut best) = (64 << 10, 0.0f64);
    loop {
        let whole = echo(bytes).await?;
        let sending = whole
            .saturating_sub(round_trip)
            .max(whole / 2)
            .max(Duration::from_micros(1));
        best = best.max(bytes as f64 / sending.as_secs_f64());
        if sending >= ENOUGH_TIME || bytes >= ENOUGH_BYTES {
            return Ok(LinkSpeed {
                round_trip,
                bytes_per_second: best,
            });
        }
        bytes *= 2;
    }
}
