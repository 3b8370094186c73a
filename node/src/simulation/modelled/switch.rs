//! An Ethernet switch in memory. Each machine has one port, which all its sockets share.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use partita_transport::Socket;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{ModelledCluster, SLOW_MOTION};
use crate::{
    runtime::{Task, lock},
    simulation::socket::{Datagram, Outlet, socket},
};

/// The most that fits in an Ethernet frame, and what the frame, IP and UDP add to it.
const MAX_PAYLOAD: usize = 1472;
const FRAMING_BYTES: usize = 66;

/// The part of a link's bandwidth that those and QUIC's own header leave to messages.
pub(super) const GOODPUT: f64 = (MAX_PAYLOAD - 36) as f64 / (MAX_PAYLOAD + FRAMING_BYTES) as f64;

/// What each message adds when it follows another out of a machine.
const MESSAGE_TIME: Duration = Duration::from_micros(10);
const ACKNOWLEDGEMENT_BYTES: usize = 100;
const FULL_PACKET_BYTES: usize = 1400;

pub(super) struct Switch {
    cluster: ModelledCluster,
    state: Mutex<State>,
}

struct State {
    ports: Vec<Port>,
    sockets: HashMap<SocketAddr, mpsc::UnboundedSender<(Instant, Datagram)>>,
}

#[derive(Clone)]
struct Port {
    sockets: u16,
    sending_until: Instant,
    receiving_until: Instant,
    /// For each recipient, whether the last packet was full, and so likely not a message's last.
    is_in_message: Vec<bool>,
}

impl Switch {
    pub(super) fn new(cluster: ModelledCluster) -> Arc<Self> {
        let port = Port {
            sockets: 0,
            sending_until: Instant::now(),
            receiving_until: Instant::now(),
            is_in_message: vec![false; cluster.machines],
        };
        Arc::new(Self {
            cluster,
            state: State {
                ports: vec![port; cluster.machines],
                sockets: HashMap::new(),
            }
            .into(),
        })
    }

    fn address(machine: usize, socket: u16) -> SocketAddr {
        SocketAddr::from((Ipv4Addr::new(10, 0, machine as u8, 1), socket))
    }

    /// The address of a machine's first socket.
    pub(super) fn listening_address(machine: usize) -> SocketAddr {
        Self::address(machine, 1)
    }

    pub(super) fn bind(self: &Arc<Self>, machine: usize) -> Socket {
        let mut state = lock(&self.state);
        state.ports[machine].sockets += 1;
        let address = Self::address(machine, state.ports[machine].sockets);
        let (sender, mut travelling) = mpsc::unbounded_channel();
        let (arrivals, inbox) = mpsc::unbounded_channel();
        state.sockets.insert(address, sender);
        let delay = Task::spawn(async move {
            while let Some((arrival, datagram)) = travelling.recv().await {
                if arrival > Instant::now() {
                    sleep_until(arrival).await;
                }
                let _ = arrivals.send(datagram);
            }
        });
        let outlet = SwitchOutlet {
            switch: self.clone(),
            machine,
            address,
            _delay: delay,
        };
        socket(outlet, inbox, address.port().into())
    }

    fn send(&self, from: &SwitchOutlet, to: SocketAddr, bytes: &[u8]) {
        let SocketAddr::V4(ip) = to else { return };
        let (state, recipient) = (&mut *lock(&self.state), usize::from(ip.ip().octets()[2]));
        let Some(socket) = state
            .sockets
            .get(&to)
            .filter(|_| bytes.len() <= MAX_PAYLOAD)
        else {
            return;
        };
        let passage = Duration::from_secs_f64(
            (bytes.len() + FRAMING_BYTES) as f64 / self.cluster.bytes_per_second,
        ) * SLOW_MOTION;

        let (now, sender) = (Instant::now(), &mut state.ports[from.machine]);
        let begins = bytes.len() > ACKNOWLEDGEMENT_BYTES
            && !std::mem::replace(
                &mut sender.is_in_message[recipient],
                bytes.len() > FULL_PACKET_BYTES,
            );
        let turning = if begins && sender.sending_until > now {
            MESSAGE_TIME * SLOW_MOTION
        } else {
            Duration::ZERO
        };
        sender.sending_until = sender.sending_until.max(now) + turning + passage;
        let earliest = sender.sending_until + self.cluster.round_trip * SLOW_MOTION / 2;

        let receiver = &mut state.ports[recipient];
        receiver.receiving_until = earliest.max(receiver.receiving_until + passage);
        let datagram = Datagram {
            bytes: bytes.to_vec(),
            sender: from.address,
        };
        let _ = socket.send((receiver.receiving_until, datagram));
    }
}

struct SwitchOutlet {
    switch: Arc<Switch>,
    machine: usize,
    address: SocketAddr,
    _delay: Task,
}

impl Outlet for SwitchOutlet {
    fn send(&self, to: SocketAddr, bytes: &[u8]) -> io::Result<()> {
        self.switch.send(self, to, bytes);
        Ok(())
    }

    fn address(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}
