//! A rank's links to the other ranks of its job.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::BoxFuture;
use partita_transport::{FrameWriter, Keys, Link};
use tokio::task::JoinSet;

use crate::{
    Error, Result,
    mesh::{Connection, Port, time_link},
    protocol::{Address, Hello, LinkSpeed, Message, PeerCall, Purpose, Secret, malformed},
    runtime::lock,
};

/// Makes a link to another rank. A simulation replaces the real sockets.
pub(crate) trait Dial: Send + Sync {
    /// Without `keys`, it presents the rank's own.
    fn dial(
        &self,
        peer: SocketAddr,
        keys: Option<Keys>,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Link>>;
}

/// Dropping it closes the links.
pub(super) struct Peers {
    hello: Hello,
    port: Port,
    dialer: Arc<dyn Dial>,
    links: Mutex<JoinSet<()>>,
    /// The ranks that have left the job for good, but still hold tickets.
    dismissed: Mutex<BTreeSet<Address>>,
}

/// Closes a link that is dropped while it still works, so that its other end need not time out.
struct Closing(Link);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.close("its job is over");
    }
}

impl Peers {
    pub(super) fn new(hello: Hello, port: Port, dialer: Arc<dyn Dial>) -> Arc<Self> {
        Arc::new(Self {
            hello,
            port,
            dialer,
            links: Mutex::default(),
            dismissed: Mutex::default(),
        })
    }

    /// Makes the link that the coordinator asks for, unless there is one.
    pub(super) async fn call(&self, call: PeerCall) -> Result<Option<LinkSpeed>> {
        if self.port.mesh.link_to(call.peer).is_none() {
            let connection = self.dial(&call).await?;
            self.carry(call.peer, connection);
        }
        if !call.measure {
            return Ok(None);
        }
        let link = self
            .port
            .mesh
            .link_to(call.peer)
            .ok_or_else(|| Error::Rank("the link has ended".into()))?;
        time_link(&link).await.map(Some)
    }

    async fn dial(&self, call: &PeerCall) -> Result<Connection> {
        let keys = call.keys.as_deref().map(Keys::from_pem).transpose()?;
        let link = self
            .dialer
            .dial(call.socket, keys, self.hello.timeout)
            .await?;
        let (mut writer, mut reader) = link.open().await?;
        writer
            .send(
                &Purpose::Peer {
                    ticket: call.ticket,
                    from: self.hello.address,
                    to: call.peer,
                },
                &[],
            )
            .await?;
        reader.expect::<()>().await?;
        Ok(Connection {
            link,
            writer,
            reader,
        })
    }

    /// Whether the rank that shows `ticket` is one of this job's, and means this rank.
    pub(super) fn expects(&self, ticket: Secret, [from, to]: [Address; 2]) -> bool {
        ticket == self.hello.secret.ticket_for(from)
            && to == self.hello.address
            && !lock(&self.dismissed).contains(&from)
    }

    /// Ends the link to a rank that has left the job for good.
    pub(super) fn dismiss(&self, peer: Address) {
        lock(&self.dismissed).insert(peer);
        if let Some(link) = self.port.mesh.link_to(peer) {
            link.close("it has left the job");
        }
    }

    /// Takes a link from a rank that it [expects](Peers::expects).
    pub(super) async fn admit(&self, from: Address, mut connection: Connection) -> Result<()> {
        connection.writer.send(&(), &[]).await?;
        self.carry(from, connection);
        Ok(())
    }

    /// Carries messages until the link ends, and then tells the coordinator.
    fn carry(&self, peer: Address, connection: Connection) {
        let (port, link) = (self.port.clone(), Closing(connection.link.clone()));
        if lock(&self.dismissed).contains(&peer) {
            return;
        }
        let carrying = port.mesh.connect(peer, connection);
        let mut links = lock(&self.links);
        while links.try_join_next().is_some() {}
        links.spawn(async move {
            let cause = tokio::select! {
                biased;
                cause = carrying => cause,
                Err(cause) = answer_echoes(&link.0) => cause,
            };
            link.0.close(&cause.to_string());
            tracing::debug!("the link to rank {peer} has ended: {cause}");
            let _ = port.send(port.mesh.coordinator(), Message::PeerLost(peer));
        });
    }
}

/// Lets a peer time the link, which is all that it may ask on further channels.
async fn answer_echoes(link: &Link) -> Result<std::convert::Infallible> {
    loop {
        let (mut writer, mut reader) = link.accept().await?;
        match reader.expect().await?.0 {
            Purpose::Echo => echo(&mut writer, &mut reader).await?,
            other => return Err(malformed(format!("a rank may not ask for {other:?}"))),
        }
    }
}

pub(super) async fn echo(
    writer: &mut FrameWriter,
    reader: &mut partita_transport::FrameReader,
) -> Result<()> {
    loop {
        writer.send(&(), &[]).await?;
        if reader.receive::<()>().await?.is_none() {
            return Ok(());
        }
    }
}
