//! A rank's front door: one coordinator at a time, that job's other ranks, and only with the keys.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use partita_transport::{Endpoint, Incoming, Link};
use tokio::{task::JoinSet, time::timeout};

use super::{
    peers::{Dial, Peers},
    session,
};
use crate::{
    Error, Result,
    mesh::{Connection, Mesh, Port},
    protocol::{Hello, Purpose, malformed},
    rank::Rank,
    runtime::lock,
};

/// Handshakes in progress at once. Further knocks are refused, and cost nothing.
const MAX_VISITORS: usize = 64;

/// A visitor that has shown the keys says at once what it wants.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Gives each coordinator its rank.
pub(crate) trait Host: Dial + 'static {
    fn arrive(&self) -> Rank;

    fn leave(&self) {}
}

struct Door<H> {
    host: Arc<H>,
    /// Those of the job that is being served, if one is.
    peers: Mutex<Weak<Peers>>,
    is_serving: tokio::sync::Mutex<()>,
}

/// Serves each coordinator that comes, until the endpoint is closed.
pub(crate) async fn serve(endpoint: &Endpoint, host: impl Host) {
    let door = Arc::new(Door {
        host: Arc::new(host),
        peers: Mutex::default(),
        is_serving: ().into(),
    });
    let mut visitors = JoinSet::new();
    while let Some(incoming) = endpoint.accept().await {
        while visitors.try_join_next().is_some() {}
        if visitors.len() < MAX_VISITORS {
            visitors.spawn(door.clone().visit(incoming));
        }
    }
}

impl<H: Host> Door<H> {
    async fn visit(self: Arc<Self>, incoming: Incoming) {
        let visitor = incoming.peer();
        let link = match incoming.establish().await {
            Ok(link) => link,
            Err(cause) => return tracing::warn!("refused {visitor}: {cause}"),
        };
        if let Err(cause) = self.admit(&link).await {
            link.close(&cause.to_string());
            tracing::info!("refused {visitor}: {cause}");
        }
    }

    async fn admit(&self, link: &Link) -> Result<()> {
        let silent = |_| Error::Rank("it has not said what it wants".into());
        let (writer, mut reader) = timeout(GREETING_TIMEOUT, link.accept())
            .await
            .map_err(silent)??;
        let purpose = timeout(GREETING_TIMEOUT, reader.expect())
            .await
            .map_err(silent)?;
        let connection = Connection {
            link: link.clone(),
            writer,
            reader,
        };
        // The channel must outlive the link, or the visitor would see it end without a cause.
        let refuse = |cause: Error| {
            link.close(&cause.to_string());
            Err(cause)
        };
        match purpose.map(|(purpose, _)| purpose) {
            Ok(Purpose::Work(hello)) => match self.is_serving.try_lock() {
                Ok(_serving) => {
                    self.work(connection, hello).await;
                    Ok(())
                }
                Err(_) => refuse(Error::Rank("it is busy with another coordinator".into())),
            },
            Ok(Purpose::Peer { job, from, to }) => {
                let peers = lock(&self.peers).upgrade();
                match peers {
                    Some(peers) => peers.admit(job, [from, to], connection).await,
                    None => refuse(Error::Rank("it has no job".into())),
                }
            }
            Ok(other) => refuse(malformed(format!(
                "it begins with {other:?}, not with a greeting"
            ))),
            Err(cause) => refuse(cause.into()),
        }
    }

    async fn work(&self, connection: Connection, hello: Hello) {
        let coordinator = connection.link.peer();
        tracing::info!("serving the coordinator at {coordinator}");
        let port = Port::new(Mesh::new(hello.coordinator), hello.address);
        let peers = Peers::new(hello.clone(), port.clone(), self.host.clone());
        *lock(&self.peers) = Arc::downgrade(&peers);
        let cause = session::run(connection, hello, self.host.arrive(), port, peers).await;
        tracing::info!("done with the coordinator at {coordinator}: {cause}");
        self.host.leave();
    }
}
