//! The UDP socket under an endpoint: the system's, or a simulated one.

use std::{io, net::SocketAddr, sync::Arc};

use quinn::{AsyncUdpSocket, Runtime, TokioRuntime};
use socket2::{Domain, Type};

use crate::{Error, Result};

/// Asked of the system in each direction. Its default drops packets from a prefill's 2 MiB bursts.
pub const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// Something that sends and receives datagrams.
#[derive(Debug)]
pub struct Socket {
    pub(crate) inner: Arc<dyn AsyncUdpSocket>,
    pub(crate) seed: Option<u64>,
    buffer_bytes: usize,
}

impl Socket {
    /// Opens a system socket, on the current tokio runtime. `[::]` takes IPv4 as well.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        Self::open(address).map_err(|cause| Error::Socket { address, cause })
    }

    fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        // All three are wishes: a system may refuse them and still carry traffic.
        let _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
        let _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
        let _ = socket.set_only_v6(false);
        socket.bind(&address.into())?;
        let buffer_bytes = socket.recv_buffer_size()?;
        Ok(Self {
            inner: TokioRuntime.wrap_udp_socket(socket.into())?,
            seed: None,
            buffer_bytes,
        })
    }

    /// Wraps a simulated socket. QUIC's own random choices are then drawn from `seed`.
    pub fn simulated(inner: Arc<dyn AsyncUdpSocket>, seed: u64) -> Self {
        Self {
            inner,
            seed: Some(seed),
            buffer_bytes: SOCKET_BUFFER_BYTES,
        }
    }

    /// The receive buffer that the system granted.
    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }
}
