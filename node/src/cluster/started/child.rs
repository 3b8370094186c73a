//! The started rank's side.

use std::{io::Write, net::IpAddr, time::Duration};

use partita_transport::Keys;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, copy, sink, stdin};

use super::{Briefing, READY, Ready, START_TIMEOUT};
use crate::{
    Error, Listener, Result,
    cluster::network::{bind, interface_address},
    protocol::version,
};

const MAX_BRIEFING_BYTES: u64 = 1 << 20;

/// Lets the link's own account of its end reach the coordinator before the news of the exit.
const LINGER: Duration = Duration::from_secs(1);

impl Listener {
    /// Serves the coordinator that started this process, and returns when that is gone. It speaks
    /// to it through standard input and output. This is what `partita rank --started-as` does.
    pub async fn serve_parent() -> Result<()> {
        Self::serve_parent_until(std::future::pending()).await
    }

    /// As [`Listener::serve_parent`], but [hands over](Listener::hand_over) its work once `signal`
    /// is ready, and then returns.
    pub async fn serve_parent_until(signal: impl Future<Output = ()>) -> Result<()> {
        let (mut input, mut line) = (BufReader::new(stdin()), String::new());
        let read = (&mut input)
            .take(MAX_BRIEFING_BYTES)
            .read_line(&mut line)
            .await;
        let briefing = read.ok().and_then(|_| serde_json::from_str(&line).ok());
        let Briefing {
            keys,
            options,
            spin,
            neighbour,
            interface,
            ports,
        } = briefing.ok_or_else(|| {
            Error::Rank(format!(
                "its orders make no sense to a rank of {}",
                version()
            ))
        })?;
        let ip = interface
            .map(|name| interface_address(&name, false))
            .transpose()?
            .or_else(ssh_address);
        let socket = move || bind(ip, ports.unwrap_or(0..=0));
        let mut setup = options.setup(spin);
        setup.hardware.neighbour = neighbour;
        let serve = async {
            let listener = Self::start(setup, Keys::from_pem(&keys)?, socket, None).await?;
            let name = || sysinfo::System::host_name().unwrap_or_default();
            let host = ip.map_or_else(name, |ip| ip.to_string());
            let ready = serde_json::json!(Ready {
                host,
                port: listener.address().port()
            });
            writeln!(std::io::stdout(), "{READY}{ready}").map_err(|_| Error::Stopped)?;
            // Behind a cut cable the input stays open for hours, but the link ends.
            tokio::select! {
                () = listener.one_visit(START_TIMEOUT) => tokio::time::sleep(LINGER).await,
                () = signal => listener.hand_over().await,
            }
            Ok(())
        };
        let mut nowhere = sink();
        tokio::select! {
            served = serve => served,
            _ = copy(&mut input, &mut nowhere) => Ok(()),
        }
    }
}

/// The address at which ssh reached this machine. A job step only inherits the variable.
fn ssh_address() -> Option<IpAddr> {
    let connection = std::env::var("SSH_CONNECTION").ok()?;
    let ip: IpAddr = connection.split(' ').nth(2)?.parse().ok()?;
    std::env::var_os("SLURM_STEP_ID")
        .is_none()
        .then_some(ip.to_canonical())
}
