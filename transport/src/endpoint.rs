//! Making and accepting links.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use quinn::{EndpointConfig, TokioRuntime};
use serde::{Deserialize, Serialize};

use crate::{Error, Fingerprint, Keys, Link, Result, Socket, keys::SERVER_NAME, tuning};

/// The first frame in each direction. Its layout never changes, so that any two releases can tell
/// each other what they are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// Both ends must have the same.
    pub protocol: u32,
    /// The program's release, for messages.
    pub release: String,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {} (protocol {})", self.release, self.protocol)
    }
}

/// A socket that makes and accepts [`Link`]s. It must be used inside a tokio runtime.
#[derive(Clone, Debug)]
pub struct Endpoint {
    quic: quinn::Endpoint,
    client: quinn::ClientConfig,
    version: Version,
}

/// How long an accepted peer may be silent, unless it asks for less. Whoever connects decides,
/// but for a public endpoint.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(600);

/// How long an accepted peer has to prove its keys and state its version.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

impl Endpoint {
    /// An endpoint that only connects.
    pub fn client(socket: Socket, keys: &Keys, version: Version) -> Result<Self> {
        Self::new(socket, keys.client(), version)
    }

    /// An endpoint that only connects, and only to the [public](Endpoint::public) one whose keys
    /// have this `fingerprint`.
    pub fn pinned(socket: Socket, fingerprint: Fingerprint, version: Version) -> Result<Self> {
        Self::new(socket, fingerprint.client()?, version)
    }

    fn new(socket: Socket, client: quinn::ClientConfig, version: Version) -> Result<Self> {
        let mut config = EndpointConfig::default();
        config.rng_seed(
            socket
                .seed
                .map(|seed| std::array::from_fn(|i| seed.to_le_bytes()[i % 8])),
        );
        let broken = |cause: &dyn fmt::Display| Error::Broken(cause.to_string());
        config
            .max_udp_payload_size(tuning::MAX_PACKET)
            .map_err(|e| broken(&e))?;
        let runtime = Arc::new(TokioRuntime);
        let quic = quinn::Endpoint::new_with_abstract_socket(config, None, socket.inner, runtime);
        Ok(Self {
            quic: quic.map_err(|e| broken(&e))?,
            client,
            version,
        })
    }

    /// An endpoint that also accepts.
    pub fn server(socket: Socket, keys: &Keys, version: Version) -> Result<Self> {
        let endpoint = Self::client(socket, keys, version)?;
        let mut config = keys.server();
        let loopback = endpoint.address()?.ip().is_loopback();
        config.transport_config(tuning::transport(LONGEST_TIMEOUT, loopback));
        endpoint.quic.set_server_config(Some(config));
        Ok(endpoint)
    }

    /// An endpoint that proves its `keys` and accepts anybody, who may be silent for `timeout`. The
    /// caller must have each peer prove itself on the link, and then [trust](Link::trust) it.
    pub fn public(
        socket: Socket,
        keys: &Keys,
        version: Version,
        timeout: Duration,
    ) -> Result<Self> {
        let endpoint = Self::client(socket, keys, version)?;
        let mut config = keys.public_server();
        let loopback = endpoint.address()?.ip().is_loopback();
        config.transport_config(tuning::public_transport(timeout, loopback));
        endpoint.quic.set_server_config(Some(config));
        Ok(endpoint)
    }

    /// The local address.
    pub fn address(&self) -> Result<SocketAddr> {
        self.quic
            .local_addr()
            .map_err(|cause| Error::Broken(cause.to_string()))
    }

    /// Connects to `peer`. Both ends give up on the link when the other is silent for `timeout`.
    pub async fn connect(&self, peer: SocketAddr, timeout: Duration) -> Result<Link> {
        let mut config = self.client.clone();
        config.transport_config(tuning::transport(timeout, peer.ip().is_loopback()));
        let connecting = self.quic.connect_with(config, peer, SERVER_NAME);
        let link = Link(
            connecting
                .map_err(|cause| Error::Broken(cause.to_string()))?
                .await?,
        );
        let introduction = async {
            let (mut writer, mut reader) = link.open().await?;
            writer.send(&self.version, &[]).await?;
            agree(&self.version, reader.expect_greeting().await?)
        };
        // Keep-alives alone would hold open a link whose peer never states its version.
        let limit = timeout.max(HANDSHAKE_TIMEOUT);
        tokio::time::timeout(limit, introduction)
            .await
            .unwrap_or(Err(Error::Silent))?;
        Ok(link)
    }

    /// The next peer that knocks, or `None` once the endpoint is closed.
    pub async fn accept(&self) -> Option<Incoming> {
        Some(Incoming {
            quic: self.quic.accept().await?,
            version: self.version.clone(),
        })
    }

    /// Closes every link with `reason`, and gives the news a moment to leave.
    pub async fn close(&self, reason: &str) {
        self.quic.close(0u32.into(), reason.as_bytes());
        let _ = tokio::time::timeout(Duration::from_millis(50), self.quic.wait_idle()).await;
    }
}

/// A peer that has not proved anything yet.
#[derive(Debug)]
pub struct Incoming {
    quic: quinn::Incoming,
    version: Version,
}

impl Incoming {
    /// The address that it claims.
    pub fn peer(&self) -> SocketAddr {
        self.quic.remote_address()
    }

    /// Checks the peer's keys and version.
    pub async fn establish(self) -> Result<Link> {
        let handshake = async {
            let link = Link(self.quic.await?);
            let (mut writer, mut reader) = link.accept().await?;
            let theirs = reader
                .expect_greeting()
                .await
                .inspect_err(|e| link.close(&e.to_string()))?;
            writer.send(&self.version, &[]).await?;
            if let Err(mismatch) = agree(&self.version, theirs) {
                // The peer hangs up once it has read ours.
                link.closed().await;
                return Err(mismatch);
            }
            Ok(link)
        };
        tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)
            .await
            .unwrap_or(Err(Error::Silent))
    }
}

fn agree(ours: &Version, theirs: Version) -> Result<()> {
    if theirs.protocol == ours.protocol {
        return Ok(());
    }
    Err(Error::Version {
        ours: ours.clone(),
        theirs,
    })
}
