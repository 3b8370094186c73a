//! Prints, as JSON, the microseconds that one row takes there and back on loopback, between two
//! threads that never sleep: over bare UDP, and over a link. An exchange can be no faster.

use std::{
    error::Error,
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use partita_transport::{Endpoint, Keys, Socket, Version};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const ROW: [u8; 4096] = [0; 4096];
const TRIPS: usize = 10_000;
const LOOPBACK: &str = "127.0.0.1:0";

fn main() -> Result<()> {
    let [udp, link] = [over_udp()?, over_a_link()?].map(|mut trips| {
        trips.sort();
        1e6 * trips[TRIPS / 2].as_secs_f64()
    });
    println!(r#"{{"udp_microseconds": {udp:.1}, "link_microseconds": {link:.1}}}"#);
    Ok(())
}

fn over_udp() -> Result<Vec<Duration>> {
    let (near, far) = (UdpSocket::bind(LOOPBACK)?, UdpSocket::bind(LOOPBACK)?);
    for (from, to) in [(&near, &far), (&far, &near)] {
        from.connect(to.local_addr()?)?;
        from.set_nonblocking(true)?;
    }
    let receive = |socket: &UdpSocket| {
        let mut row = ROW;
        while socket.recv(&mut row).is_err() {}
    };
    thread::spawn(move || {
        (0..TRIPS).try_for_each(|_| {
            receive(&far);
            far.send(&ROW).map(drop)
        })
    });
    let trip = |_| {
        let start = Instant::now();
        near.send(&ROW)?;
        receive(&near);
        Ok(start.elapsed())
    };
    (0..TRIPS).map(trip).collect()
}

fn over_a_link() -> Result<Vec<Duration>> {
    let (keys, version) = (
        Keys::generate()?,
        Version {
            protocol: 0,
            release: String::new(),
        },
    );
    let (near, far) = (spinning()?, spinning()?);
    let socket = || Result::Ok(Socket::bind(LOOPBACK.parse()?)?);
    let server =
        far.block_on(async { Result::Ok(Endpoint::server(socket()?, &keys, version.clone())?) })?;
    let address = server.address()?;
    thread::spawn(move || far.block_on(echo(server)));
    near.block_on(async {
        let client = Endpoint::client(socket()?, &keys, version)?;
        let link = client.connect(address, Duration::from_secs(10)).await?;
        let ((mut writer, mut reader), mut trips) = (link.open().await?, Vec::new());
        for _ in 0..TRIPS {
            let start = Instant::now();
            writer.send(&(), &[Bytes::from_static(&ROW)]).await?;
            reader.expect::<()>().await?;
            trips.push(start.elapsed());
        }
        Ok(trips)
    })
}

async fn echo(server: Endpoint) -> Result<()> {
    let link = server
        .accept()
        .await
        .ok_or("nobody came")?
        .establish()
        .await?;
    let (mut writer, mut reader) = link.accept().await?;
    while let Some(((), row)) = reader.receive().await? {
        writer.send(&(), &[row]).await?;
    }
    Ok(())
}

fn spinning() -> Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.spawn(async {
        loop {
            tokio::task::yield_now().await;
        }
    });
    Ok(runtime)
}
