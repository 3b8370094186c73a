//! Peers that hold the right keys, but do not keep to the protocol.

use std::{net::SocketAddr, time::Duration};

use partita::GroupedOperationRequirement::{GatedProduct, GatedProductTensorParallelPartial};
use partita_transport::{Endpoint, Error, Keys, Socket, Version};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(30);

fn endpoint(site: &Site, protocol: u32) -> Endpoint {
    let keys = Keys::from_pem(&std::fs::read_to_string(site.path("keys.pem")).unwrap()).unwrap();
    let socket = Socket::bind(([127, 0, 0, 1], 0).into()).unwrap();
    Endpoint::server(
        socket,
        &keys,
        Version {
            protocol,
            release: "0.0.7".into(),
        },
    )
    .unwrap()
}

/// Asks a real rank.
async fn protocol(site: &Site, rank: SocketAddr) -> u32 {
    match endpoint(site, 0).connect(rank, TIMEOUT).await {
        Err(Error::Version { theirs, .. }) => theirs.protocol,
        other => panic!("{other:?}"),
    }
}

/// Bad frames, each with what it must be called.
fn bad_frames() -> Vec<(Vec<u8>, &'static str)> {
    let rng = &mut ChaCha8Rng::seed_from_u64(4);
    let mut frame = |header: u32, payload: u32| {
        let lengths = [header, payload].into_iter().flat_map(u32::to_le_bytes);
        lengths
            .chain((0..300).map(|_| rng.random()))
            .collect::<Vec<u8>>()
    };
    vec![
        (frame(u32::MAX, 0), "oversized frame"),
        (frame(1, u32::MAX), "oversized frame"),
        (frame(0, 0).split_off(8), "oversized frame"),
        (frame(300, 0), "malformed frame"),
        (frame(100, 200), "malformed frame"),
        (frame(1000, 0), "malformed frame"),
    ]
}

#[tokio::test]
async fn a_rank_hangs_up_on_bad_frames_and_serves_on() {
    let site = Site::new();
    let (_rank, address) = site.listen("127.0.0.1:0", "keys.pem");
    let endpoint = endpoint(&site, protocol(&site, address).await);
    for (bytes, complaint) in bad_frames() {
        for at_work in [false, true] {
            let link = endpoint.connect(address, TIMEOUT).await.unwrap();
            let (mut writer, _reader) = link.open().await.unwrap();
            if at_work {
                // The first purpose of a channel, with a secret, two addresses, a timeout, a shard id,
                // no model, and the aim to work.
                let greeting = (
                    0u32,
                    [7u8; 16],
                    [1usize, 0],
                    TIMEOUT,
                    0u64,
                    None::<()>,
                    false,
                );
                writer.send(&greeting, &[]).await.unwrap();
            }
            writer.send_unframed(&bytes).await.unwrap();
            drop(writer);
            assert_says(&link.closed().await.to_string(), complaint);
        }
    }
    site.write_with(address);
    assert_scored_together(&site.run(&SCORE), 2);
}

#[tokio::test]
async fn a_coordinator_drops_a_rank_that_sends_bad_frames() {
    let site = Site::new();
    let (_rank, address) = site.listen("127.0.0.1:0", "keys.pem");
    let protocol = protocol(&site, address).await;
    for (index, (bytes, complaint)) in bad_frames().into_iter().enumerate() {
        let endpoint = endpoint(&site, protocol);
        site.write_with(endpoint.address().unwrap());
        let misbehave = async {
            let link = endpoint.accept().await.unwrap().establish().await.unwrap();
            let (mut writer, _reader) = link.accept().await.unwrap();
            let mut _weights = None;
            if index % 2 == 1 {
                // Greets as a rank does, and waits until it is offered weights.
                let operations = vec![GatedProduct, GatedProductTensorParallelPartial];
                let info = (
                    "0.0.7",
                    "CPU",
                    operations,
                    (vec!["F32", "BF16"], vec!["attention"], 4096usize),
                    1u64 << 30,
                    [None::<()>; 2],
                    [false; 2],
                    [None::<()>; 3],
                );
                writer.send(&info, &[]).await.unwrap();
                _weights = Some(link.accept().await.unwrap());
            }
            writer.send_unframed(&bytes).await.unwrap();
            drop(writer);
            link.closed().await;
        };
        let (coordinator, ()) = tokio::join!(site.builder().start(), misbehave);
        let coordinator = coordinator.unwrap();
        assert_says(&rank(&coordinator, 1).problem.unwrap(), complaint);
        assert_answers(&coordinator, || ()).await;
    }
}

#[tokio::test]
async fn mismatched_versions_are_both_named() {
    let site = Site::new();
    partita::create_keys(site.path("keys.pem")).unwrap();
    let endpoint = endpoint(&site, 0);
    site.write_with(endpoint.address().unwrap());
    let old_rank = async { endpoint.accept().await.unwrap().establish().await };
    let (coordinator, _) = tokio::join!(site.builder().start(), old_rank);
    let problem = rank(&coordinator.unwrap(), 1).problem.unwrap();
    assert_says(&problem, "version 0.0.7");
    assert_says(&problem, concat!("version ", env!("CARGO_PKG_VERSION")));
}
