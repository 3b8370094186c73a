//! A rank's links to the other ranks of its job.

use std::{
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
    protocol::{Address, Hello, LinkSpeed, Message, PeerCall, Purpose, malformed},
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
                    job: self.hello.job,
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

    /// Takes a link that another rank has made, if it is one of this job's and means this rank.
    pub(super) async fn admit(
        &self,
        job: u64,
        [from, to]: [Address; 2],
        mut connection: Connection,
    ) -> Result<()> {
        let Hello {
            address,
            coordinator,
            ..
        } = self.hello;
        if job != self.hello.job || to != address || [address, coordinator].contains(&from) {
            return Err(Error::Rank("it is not the rank that was meant".into()));
        }
        connection.writer.send(&(), &[]).await?;
        self.carry(from, connection);
        Ok(())
    }

    /// Carries messages until the link ends, and then tells the coordinator.
    fn carry(&self, peer: Address, connection: Connection) {
        let (port, link) = (self.port.clone(), Closing(connection.link.clone()));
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
