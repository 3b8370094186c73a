//! Real links on loopback.

use std::time::Duration;

use bytes::Bytes;
use partita_transport::*;

const PATIENCE: Duration = Duration::from_secs(30);

fn version(protocol: u32) -> Version {
    Version {
        protocol,
        release: format!("0.{protocol}"),
    }
}

fn socket() -> Socket {
    Socket::bind("127.0.0.1:0".parse().unwrap()).unwrap()
}

async fn meet(client: (&Keys, u32), server: (&Keys, u32)) -> (Result<Link>, Result<Link>) {
    let server = Endpoint::server(socket(), server.0, version(server.1)).unwrap();
    let client = Endpoint::client(socket(), client.0, version(client.1)).unwrap();
    let accept = async { server.accept().await.unwrap().establish().await };
    tokio::join!(client.connect(server.address().unwrap(), PATIENCE), accept)
}

async fn pair() -> (Link, Link) {
    let keys = Keys::generate().unwrap();
    let copy = Keys::from_pem(&keys.to_pem().replace('\n', "\r\n")).unwrap();
    let (client, server) = meet((&keys, 1), (&copy, 1)).await;
    (client.unwrap(), server.unwrap())
}

#[tokio::test]
async fn frames_arrive_whole_and_in_order() {
    let (client, server) = pair().await;
    let large: Bytes = (0..20_000_000u32).map(|i| (i % 251) as u8).collect();
    let send = async {
        let (mut writer, _reader) = client.open().await.unwrap();
        writer.send(&"empty", &[]).await.unwrap();
        writer
            .send(&"large", &[large.slice(..5), large.slice(5..)])
            .await
            .unwrap();
    };
    let receive = async {
        let (_writer, mut reader) = server.accept().await.unwrap();
        assert_eq!(
            reader.expect().await.unwrap(),
            ("empty".to_owned(), Bytes::new())
        );
        assert!(reader.expect().await.unwrap() == ("large".to_owned(), large.clone()));
        assert!(reader.receive::<String>().await.unwrap().is_none());
    };
    tokio::join!(send, receive);
}

#[tokio::test]
async fn bad_frames_are_named() {
    let (client, server) = pair().await;
    for (bytes, expected) in [
        (
            &[255, 255, 255, 255, 0, 0, 0, 0][..],
            "oversized frame: a header",
        ),
        (
            &[1, 0, 0, 0, 255, 255, 255, 255],
            "oversized frame: a payload",
        ),
        (&[1, 0, 0], "ends too early"),
        (&[1, 0, 0, 0, 9, 0, 0, 0, 0, 1], "ends too early"),
        (&[2, 0, 0, 0, 0, 0, 0, 0, 0, 0], "left over"),
        (
            &[9, 0, 0, 0, 0, 0, 0, 0, 253, 9, 9, 9, 9, 9, 9, 9, 9],
            "cannot be read",
        ),
    ] {
        client
            .open()
            .await
            .unwrap()
            .0
            .send_unframed(bytes)
            .await
            .unwrap();
        let error = server
            .accept()
            .await
            .unwrap()
            .1
            .receive::<String>()
            .await
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{bytes:?}: {error}");
    }
}

#[tokio::test]
async fn strangers_are_refused_by_both_ends() {
    let (ours, theirs) = (Keys::generate().unwrap(), Keys::generate().unwrap());
    let (client, server) = meet((&ours, 1), (&theirs, 1)).await;
    assert!(matches!(client, Err(Error::WrongKeys)), "{client:?}");
    assert!(matches!(server, Err(Error::WrongKeys)), "{server:?}");
}

#[tokio::test]
async fn mismatched_versions_are_both_named_at_both_ends() {
    let keys = Keys::generate().unwrap();
    let (client, server) = meet((&keys, 1), (&keys, 2)).await;
    for message in [client, server].map(|end| end.unwrap_err().to_string()) {
        assert!(
            message.contains("version 0.1") && message.contains("version 0.2"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_closing_reason_reaches_the_peer() {
    let (client, server) = pair().await;
    server.close("busy");
    assert!(matches!(client.closed().await, Error::Closed(reason) if reason == "busy"));
}

#[tokio::test]
async fn a_public_endpoint_is_known_by_its_fingerprint_and_takes_only_small_greetings() {
    let (keys, other) = (Keys::generate().unwrap(), Keys::generate().unwrap());
    let server = Endpoint::public(socket(), &keys, version(1), PATIENCE).unwrap();
    let call = async |expected: &Keys| {
        let client = Endpoint::pinned(socket(), expected.fingerprint(), version(1)).unwrap();
        let accept = async { server.accept().await.unwrap().establish().await };
        tokio::join!(client.connect(server.address().unwrap(), PATIENCE), accept)
    };
    let (client, _) = call(&other).await;
    assert!(matches!(client, Err(Error::WrongKeys)), "{client:?}");

    let (client, accepted) = call(&keys).await;
    let (client, accepted) = (client.unwrap(), accepted.unwrap());
    let (mut writer, _reader) = client.open().await.unwrap();
    writer.send(&"hello", &[]).await.unwrap();
    writer.send(&"x".repeat(9000), &[]).await.unwrap();
    let (_writer, mut reader) = accepted.accept().await.unwrap();
    assert_eq!(reader.expect_greeting::<String>().await.unwrap(), "hello");
    let long = reader.expect_greeting::<String>().await;
    assert!(matches!(long, Err(Error::Oversized { .. })), "{long:?}");
}
