//! Asking a listening rank whether it is alive.

use std::{path::Path, time::Duration};

use super::{
    keys,
    network::{Address, Dialer},
};
use crate::{Error, Result};

/// A rank's network has a thread of its own, so it answers however busy its device is.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Checks that the rank at `address` answers, speaks this version's protocol and holds the keys in
/// the file `keys`, or else in [`default_keys`](crate::default_keys). Its job is not disturbed.
pub async fn ping(address: &str, keys: Option<&Path>) -> Result<()> {
    let address: Address = address.parse().map_err(Error::Settings)?;
    let dialer = Dialer {
        keys: keys::read(keys)?,
        interface: None,
    };
    let advice = "start `partita rank --listen` there, and open that UDP port in its firewall";
    let link = dialer.dial_any(&[address], TIMEOUT, advice).await?;
    link.close("it was only a ping");
    // The rank would otherwise wait for a greeting, if this process ended before the news left.
    tokio::time::sleep(Duration::from_millis(10)).await;
    Ok(())
}
