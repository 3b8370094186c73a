//! quinn's socket on any simulated network.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use partita_transport::Socket;
use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use tokio::sync::mpsc;

use crate::runtime::lock;

pub(super) struct Datagram {
    pub bytes: Vec<u8>,
    pub sender: SocketAddr,
}

/// A socket's way into its network.
pub(super) trait Outlet: Send + Sync + 'static {
    /// It must not block.
    fn send(&self, to: SocketAddr, bytes: &[u8]) -> io::Result<()>;

    fn address(&self) -> io::Result<SocketAddr>;
}

/// A socket that sends through `outlet` and receives from `inbox`. QUIC draws from `seed`.
pub(super) fn socket(
    outlet: impl Outlet,
    inbox: mpsc::UnboundedReceiver<Datagram>,
    seed: u64,
) -> Socket {
    let inbox = Mutex::new(inbox);
    Socket::simulated(Arc::new(SimulatedSocket { inbox, outlet }), seed)
}

struct SimulatedSocket<O> {
    inbox: Mutex<mpsc::UnboundedReceiver<Datagram>>,
    outlet: O,
}

impl<O: Outlet> AsyncUdpSocket for SimulatedSocket<O> {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        self.outlet.send(transmit.destination, transmit.contents)
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let Some(Datagram { bytes, sender }) = ready!(lock(&self.inbox).poll_recv(context)) else {
            return Poll::Ready(Err(io::ErrorKind::NotConnected.into()));
        };
        let len = bytes.len();
        buffers[0][..len].copy_from_slice(&bytes);
        meta[0] = RecvMeta {
            addr: sender,
            len,
            stride: len,
            ..RecvMeta::default()
        };
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.outlet.address()
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

impl<O: Outlet> fmt::Debug for SimulatedSocket<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outlet.address().fmt(f)
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
