//! Finding a coordinator by mDNS. What is announced is only a hint: the link checks its keys.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use mdns_sd::{IfKind, Receiver, ServiceDaemon, ServiceEvent, ServiceInfo};
use partita_transport::Fingerprint;

const SERVICE: &str = "_partita._udp.local.";

/// Stops its thread when dropped.
struct Daemon(ServiceDaemon);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

/// The coordinator's name on the network, from which no part of a code follows.
fn instance(coordinator: Fingerprint) -> String {
    format!("partita-{}", &blake3::hash(&coordinator.0).to_hex()[..16])
}

/// Answers for a coordinator until it is dropped.
pub(super) struct Announcement(#[expect(dead_code, reason = "it works while it lives")] Daemon);

impl Announcement {
    /// On the interfaces that `socket` is bound to.
    pub(super) fn start(coordinator: Fingerprint, socket: SocketAddr) -> mdns_sd::Result<Self> {
        let (daemon, name) = (Daemon(ServiceDaemon::new()?), instance(coordinator));
        let (host, port, facts) = (format!("{name}.local."), socket.port(), HashMap::new());
        let service = if socket.ip().is_unspecified() {
            ServiceInfo::new(SERVICE, &name, &host, (), port, facts)?.enable_addr_auto()
        } else {
            daemon.0.disable_interface(IfKind::All)?;
            daemon.0.enable_interface(socket.ip())?;
            ServiceInfo::new(SERVICE, &name, &host, socket.ip(), port, facts)?
        };
        daemon.0.register(service)?;
        Ok(Self(daemon))
    }
}

/// Asks for one coordinator until it is dropped.
pub(super) struct Search {
    name: String,
    events: Receiver<ServiceEvent>,
    found: Vec<SocketAddr>,
    _daemon: Daemon,
}

impl Search {
    pub(super) fn start(coordinator: Fingerprint) -> mdns_sd::Result<Self> {
        let daemon = Daemon(ServiceDaemon::new()?);
        Ok(Self {
            name: instance(coordinator),
            events: daemon.0.browse(SERVICE)?,
            found: Vec::new(),
            _daemon: daemon,
        })
    }

    /// Where it was last said to be.
    pub(super) fn found(&mut self) -> &[SocketAddr] {
        let needs_scope = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        for event in self.events.try_iter() {
            if let ServiceEvent::ServiceResolved(service) = event
                && service.get_fullname().starts_with(&self.name)
            {
                let ips = service.get_addresses().iter().map(|ip| ip.to_ip_addr());
                let usable = ips.filter(|ip| !needs_scope(ip) && !ip.is_loopback());
                self.found = usable
                    .map(|ip| SocketAddr::new(ip, service.get_port()))
                    .collect();
                self.found.sort();
            }
        }
        &self.found
    }
}
