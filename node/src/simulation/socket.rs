//! quinn's socket on turmoil's network. turmoil delays, reorders and partitions; this adds the loss
//! of single packets, a bandwidth, and the silence of a frozen machine.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use partita_transport::Socket;
use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use rand::{RngExt, rngs::ChaCha8Rng};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use turmoil::net::UdpSocket;

use super::{Network, host::Host};
use crate::runtime::{Task, lock};

/// The clock's timers are no finer than this.
const TIMER_GRAIN: Duration = Duration::from_millis(1);

/// What all sockets of a run share.
pub(super) struct Wire {
    pub network: Network,
    pub rng: Mutex<ChaCha8Rng>,
    /// Of the time, size and destination of every packet.
    pub fingerprint: Mutex<blake3::Hasher>,
}

impl Wire {
    /// Opens a socket on the turmoil host that is running.
    pub(super) async fn bind(self: &Arc<Self>, host: &Arc<Host>, port: u16) -> io::Result<Socket> {
        let udp = Arc::new(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).await?);
        let (arrivals, inbox) = mpsc::unbounded_channel();
        let rate = self.network.bytes_per_second;
        let socket = SimulatedSocket {
            _receiver: Task::spawn(receive(udp.clone(), host.clone(), rate, arrivals)),
            wire: self.clone(),
            host: host.clone(),
            inbox: Mutex::new(inbox),
            udp,
        };
        Ok(Socket::simulated(
            Arc::new(socket),
            lock(&self.rng).random(),
        ))
    }
}

pub(super) type Datagram = (Vec<u8>, SocketAddr);

/// Gives quinn a datagram that has arrived.
pub(super) fn hand_over(
    arrival: Option<Datagram>,
    buffers: &mut [IoSliceMut<'_>],
    facts: &mut [RecvMeta],
) -> io::Result<usize> {
    let (bytes, addr) = arrival.ok_or(io::ErrorKind::NotConnected)?;
    let len = bytes.len();
    buffers[0][..len].copy_from_slice(&bytes);
    facts[0] = RecvMeta {
        addr,
        len,
        stride: len,
        ..RecvMeta::default()
    };
    Ok(1)
}

async fn receive(
    udp: Arc<UdpSocket>,
    host: Arc<Host>,
    bytes_per_second: u32,
    arrivals: mpsc::UnboundedSender<Datagram>,
) {
    let (mut buffer, mut free) = (vec![0; usize::from(u16::MAX)], Instant::now());
    while let Ok((length, sender)) = udp.recv_from(&mut buffer).await {
        let passage = Duration::from_secs(length as u64) / bytes_per_second.max(1);
        free = free.max(Instant::now() - TIMER_GRAIN) + passage;
        if free > Instant::now() {
            sleep_until(free).await;
        }
        host.thawed().await;
        let _ = arrivals.send((buffer[..length].to_vec(), sender));
    }
}

struct SimulatedSocket {
    udp: Arc<UdpSocket>,
    wire: Arc<Wire>,
    host: Arc<Host>,
    inbox: Mutex<mpsc::UnboundedReceiver<Datagram>>,
    _receiver: Task,
}

impl AsyncUdpSocket for SimulatedSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(
        &self,
        Transmit {
            destination,
            contents,
            ..
        }: &Transmit,
    ) -> io::Result<()> {
        let facts = [
            turmoil::elapsed().as_millis() as u64,
            contents.len() as u64,
            destination.port().into(),
        ];
        lock(&self.wire.fingerprint).update(bytemuck::bytes_of(&facts));
        let lost = lock(&self.wire.rng).random::<f64>() < self.wire.network.loss;
        if !lost && !self.host.is_frozen() {
            self.udp.try_send_to(contents, *destination)?;
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        facts: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(hand_over(
            ready!(lock(&self.inbox).poll_recv(context)),
            buffers,
            facts,
        ))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.udp.local_addr()
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

impl fmt::Debug for SimulatedSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.udp.fmt(f)
    }
}

#[derive(Debug)]
pub(super) struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
