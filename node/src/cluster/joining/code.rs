//! The word that lets a machine join.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use data_encoding::BASE32_NOPAD;
use partita_transport::Fingerprint;

use crate::{Error, Result, protocol::Secret};

const FORMAT: u8 = 1;

/// Enough to tell a mistyped code from a wrong one.
const CHECKSUM_BYTES: usize = 3;

/// Written in base 32: the format, the fingerprint, the invitation, the port, each address after its
/// length, and a checksum.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Code {
    pub coordinator: Fingerprint,
    pub invitation: Secret,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

impl Code {
    pub(super) fn sockets(&self) -> Vec<SocketAddr> {
        let socket = |&ip| SocketAddr::new(ip, self.port);
        self.addresses.iter().map(socket).collect()
    }

    /// Not `Display`, so that no log shows it by accident.
    pub(super) fn reveal(&self) -> String {
        let mut bytes = vec![FORMAT];
        bytes.extend(self.coordinator.0);
        bytes.extend(self.invitation.0);
        bytes.extend(self.port.to_be_bytes());
        for address in &self.addresses {
            let octets = match address {
                IpAddr::V4(ip) => ip.octets().to_vec(),
                IpAddr::V6(ip) => ip.octets().to_vec(),
            };
            bytes.push(octets.len() as u8);
            bytes.extend(octets);
        }
        bytes.extend(checksum(&bytes));
        BASE32_NOPAD.encode(&bytes).to_lowercase()
    }

    fn from_fields(bytes: &[u8]) -> Option<Self> {
        let (coordinator, bytes) = bytes.split_first_chunk()?;
        let (invitation, bytes) = bytes.split_first_chunk()?;
        let (port, mut bytes) = bytes.split_first_chunk()?;
        let mut addresses = Vec::new();
        while let Some((&length, rest)) = bytes.split_first() {
            let (octets, rest) = rest.split_at_checked(length.into())?;
            let ipv4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
            addresses.push(
                ipv4.or(<[u8; 16]>::try_from(octets).map(IpAddr::from))
                    .ok()?,
            );
            bytes = rest;
        }
        Some(Self {
            coordinator: Fingerprint(*coordinator),
            invitation: Secret(*invitation),
            port: u16::from_be_bytes(*port),
            addresses,
        })
    }
}

impl FromStr for Code {
    type Err = Error;

    /// In either letter case, and even if a terminal has broken the line.
    fn from_str(text: &str) -> Result<Self> {
        let wrong = || {
            Error::Settings(
                "this code is wrong or incomplete: copy the whole line that --invite printed"
                    .into(),
            )
        };
        let text = text.replace(char::is_whitespace, "").to_ascii_uppercase();
        let bytes = BASE32_NOPAD.decode(text.as_bytes()).map_err(|_| wrong())?;
        let whole = bytes.split_last_chunk();
        match whole.filter(|(bytes, sum)| checksum(bytes) == **sum) {
            Some(([FORMAT, fields @ ..], _)) => Self::from_fields(fields).ok_or_else(wrong),
            Some(_) => Err(Error::Settings(
                "this code is from another version of Partita: install the same on both machines"
                    .into(),
            )),
            None => Err(wrong()),
        }
    }
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let hash = blake3::hash(bytes);
    std::array::from_fn(|index| hash.as_bytes()[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code() -> Code {
        Code {
            coordinator: Fingerprint([7; 16]),
            invitation: Secret([9; 16]),
            port: 7401,
            addresses: vec![[10, 0, 0, 2].into(), "fd00::2".parse().unwrap()],
        }
    }

    #[test]
    fn a_code_reads_the_same_however_it_was_pasted() {
        let text = code().reveal();
        let broken = format!(" {}\r\n{}\n", &text[..40], &text[40..]);
        for pasted in [text.to_uppercase(), broken, text] {
            assert_eq!(pasted.parse::<Code>().unwrap(), code());
        }
    }

    #[test]
    fn any_slip_is_noticed_and_not_repeated_in_the_message() {
        let text = code().reveal();
        for index in 0..text.len() {
            let (before, after) = (&text[..index], &text[index + 1..]);
            let other = if text[index..].starts_with('a') {
                'b'
            } else {
                'a'
            };
            let slips = [
                format!("{before}{other}{after}"),
                format!("{before}{after}"),
            ];
            for slip in slips.iter().map(String::as_str).chain([before]) {
                let message = slip.parse::<Code>().unwrap_err().to_string();
                assert!(message.starts_with("this code is wrong") && !message.contains(&text[..8]));
            }
        }
    }
}
