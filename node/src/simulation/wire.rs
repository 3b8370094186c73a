//! Sockets on turmoil's network. turmoil delays, reorders and partitions; this adds the loss of
//! single packets, a bandwidth, and the silence of a frozen machine.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use partita_transport::Socket;
use rand::{RngExt, rngs::ChaCha8Rng};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use turmoil::net::UdpSocket;

use super::{
    Network,
    host::Host,
    socket::{Datagram, Outlet, socket},
};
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
        let outlet = WireOutlet {
            _receiver: Task::spawn(receive(udp.clone(), host.clone(), rate, arrivals)),
            wire: self.clone(),
            host: host.clone(),
            udp,
        };
        Ok(socket(outlet, inbox, lock(&self.rng).random()))
    }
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
        let bytes = buffer[..length].to_vec();
        let _ = arrivals.send(Datagram { bytes, sender });
    }
}

struct WireOutlet {
    udp: Arc<UdpSocket>,
    wire: Arc<Wire>,
    host: Arc<Host>,
    _receiver: Task,
}

impl Outlet for WireOutlet {
    fn send(&self, to: SocketAddr, bytes: &[u8]) -> io::Result<()> {
        let facts = [
            turmoil::elapsed().as_millis() as u64,
            bytes.len() as u64,
            to.port().into(),
        ];
        lock(&self.wire.fingerprint).update(bytemuck::bytes_of(&facts));
        let lost = lock(&self.wire.rng).random::<f64>() < self.wire.network.loss;
        if !lost && !self.host.is_frozen() {
            self.udp.try_send_to(bytes, to)?;
        }
        Ok(())
    }

    fn address(&self) -> io::Result<SocketAddr> {
        self.udp.local_addr()
    }
}
