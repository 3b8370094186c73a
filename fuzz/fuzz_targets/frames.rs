//! Any bytes on a channel of a real link, on loopback, give a message or an error.

#![no_main]

use std::{sync::LazyLock, time::Duration};

use partita_transport::{Endpoint, Keys, Link, Socket, Version};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());

static LINKS: LazyLock<[Link; 2]> = LazyLock::new(|| RUNTIME.block_on(connect()));

async fn connect() -> [Link; 2] {
    let keys = Keys::generate().unwrap();
    let socket = || Socket::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let version = || Version {
        protocol: 0,
        release: String::new(),
    };
    let server = Endpoint::server(socket(), &keys, version()).unwrap();
    let client = Endpoint::client(socket(), &keys, version()).unwrap();
    let call = client.connect(server.address().unwrap(), Duration::from_secs(60));
    let accept = async { server.accept().await.unwrap().establish().await };
    let (sender, receiver) = futures::join!(call, accept);
    [sender.unwrap(), receiver.unwrap()]
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [kind, header_length, frame @ ..] = bytes else {
        return;
    };
    // Most inputs get the right lengths, so that their headers are read.
    let lengths = match frame.len().checked_sub(usize::from(*header_length)) {
        Some(payload) => [u32::from(*header_length), payload as u32]
            .map(u32::to_le_bytes)
            .concat(),
        None => Vec::new(),
    };
    let [sender, receiver] = &*LINKS;
    RUNTIME.block_on(async {
        let (mut writer, _) = sender.open().await.unwrap();
        writer
            .send_unframed(&[&lengths, frame].concat())
            .await
            .unwrap();
        drop(writer);
        let (_, mut reader) = receiver.accept().await.unwrap();
        let _ = partita::testing::read_frame(&mut reader, *kind).await;
    });
});
