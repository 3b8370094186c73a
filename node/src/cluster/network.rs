//! Addresses, interfaces and ports, and reaching a rank through them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    str::FromStr,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use partita_transport::{Endpoint, Keys, Link, Socket};
use tokio::time::timeout;

use crate::{
    Error, Result, TransportError,
    protocol::version,
    rank::{Admission, Connector, Joined},
};

/// Of a listening rank whose address names none.
pub(super) const DEFAULT_PORT: u16 = 7400;

/// For looking up a name, and for a handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A host name or an IP address, and perhaps a port.
#[derive(Clone, Debug)]
pub(super) struct Address {
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let is_ipv6 = |host: &str| {
            host.split('%')
                .next()
                .unwrap_or(host)
                .parse::<Ipv6Addr>()
                .is_ok()
        };
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !is_ipv6(text) && !text.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        let host = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
            .unwrap_or(host);
        let plain = |c: char| c.is_alphanumeric() || ".-_".contains(c);
        let allowed = |c: char| plain(c) || (is_ipv6(host) && ":%".contains(c));
        // The system would take a lone port for an IPv4 address.
        let no_host = host.chars().all(|c| c.is_ascii_digit());
        if no_host || host.starts_with('-') || !host.chars().all(allowed) {
            return Err(format!(
                "`{text}` is not an address such as nas.local:7400, 10.0.0.2:7400 or [fd00::2]:7400"
            ));
        }
        let number = |port: &str| port.parse().map_err(|_| format!("`{port}` is not a port"));
        Ok(Self {
            host: host.into(),
            port: port.map(number).transpose()?,
        })
    }
}

impl Address {
    pub(super) fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// IPv4 first, since that is what most ranks listen on. Never empty.
    pub(super) async fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let unknown =
            |cause: &dyn fmt::Display| Error::Rank(format!("cannot find {}: {cause}", self.host));
        let lookup = tokio::net::lookup_host((&*self.host, self.port.unwrap_or(DEFAULT_PORT)));
        let found = timeout(CONNECT_TIMEOUT, lookup)
            .await
            .map_err(|_| unknown(&"no name server answers"));
        let mut found: Vec<_> = found?.map_err(|cause| unknown(&cause))?.collect();
        found.sort_by_key(SocketAddr::is_ipv6);
        if found.is_empty() {
            Err(unknown(&"it has no address"))
        } else {
            Ok(found)
        }
    }
}

/// This machine's address on `interface`, which is a name such as `eth0` or the address itself.
pub(super) fn interface_address(interface: &str, prefer_ipv6: bool) -> Result<IpAddr> {
    if let Ok(ip) = interface.parse() {
        return Ok(ip);
    }
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let named = all
        .iter()
        .filter(|found| found.name.eq_ignore_ascii_case(interface));
    named
        .map(if_addrs::Interface::ip)
        .min_by_key(|ip| ip.is_ipv6() != prefer_ipv6)
        .ok_or_else(|| {
            let known: Vec<_> = all
                .iter()
                .map(|it| format!("{} ({})", it.name, it.ip()))
                .collect();
            Error::Settings(format!(
                "no interface `{interface}` is up, only {}",
                known.join(", ")
            ))
        })
}

/// A socket on the first of `ports` that is free: at `ip`, or else at every address.
pub(super) fn bind(ip: Option<IpAddr>, ports: RangeInclusive<u16>) -> Result<Socket> {
    let at = |ip: IpAddr, port| Socket::bind(SocketAddr::new(ip, port));
    let mut refusal = Error::Settings("the range of ports is empty".into());
    for port in ports {
        let everywhere = || {
            at(Ipv6Addr::UNSPECIFIED.into(), port)
                .or_else(|_| at(Ipv4Addr::UNSPECIFIED.into(), port))
        };
        match ip.map_or_else(everywhere, |ip| at(ip, port)) {
            Ok(socket) => return Ok(socket),
            Err(cause) => refusal = cause.into(),
        }
    }
    Err(refusal)
}

/// The coordinator's end of a link that is yet to be made.
#[derive(Clone)]
pub(super) struct Dialer {
    pub keys: Keys,
    pub interface: Option<String>,
}

impl Dialer {
    pub(super) async fn dial(&self, peer: SocketAddr, silence: Duration) -> Result<Link> {
        let local = match (&self.interface, peer.ip()) {
            (_, IpAddr::V4(ip)) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            (_, ip) if ip.is_loopback() => ip,
            (Some(interface), ip) => interface_address(interface, ip.is_ipv6())?,
            (None, IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            (None, IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let endpoint = Endpoint::client(bind(Some(local), 0..=0)?, &self.keys, version())?;
        let link = timeout(CONNECT_TIMEOUT, endpoint.connect(peer, silence)).await;
        link.unwrap_or(Err(TransportError::Silent))
            .map_err(Error::from)
    }

    /// Tries each address of each place in turn: tried at once, a rank would find itself busy.
    /// `advice` says what to do if none answers.
    pub(super) async fn dial_any(
        &self,
        places: &[Address],
        silence: Duration,
        advice: &str,
    ) -> Result<Link> {
        let (mut tried, mut unknown) = (Vec::new(), None);
        for place in places {
            let peers = place.resolve().await.map_err(|cause| unknown = Some(cause));
            for peer in peers.unwrap_or_default() {
                if tried.contains(&peer.to_string()) {
                    continue;
                }
                match self.dial(peer, silence).await {
                    Err(Error::Transport(cause)) if matches!(*cause, TransportError::Silent) => {}
                    answered => return answered,
                }
                tried.push(peer.to_string());
            }
        }
        let silent = || {
            Error::Rank(format!(
                "it does not answer at {}: {advice}",
                tried.join(" or ")
            ))
        };
        Err(unknown.filter(|_| tried.is_empty()).unwrap_or_else(silent))
    }
}

/// A rank that is running already.
pub(super) struct Listening {
    pub address: Address,
    pub dialer: Dialer,
}

impl Connector for Listening {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        Box::pin(async move {
            let advice =
                "start `partita rank --listen` there, and open that UDP port in its firewall";
            let places = std::slice::from_ref(&self.address);
            let link = self
                .dialer
                .dial_any(places, admission.timeout, advice)
                .await?;
            Ok(Joined {
                handle: admission.greet(link, None).await?,
                ended: std::future::pending().boxed(),
            })
        })
    }
}
