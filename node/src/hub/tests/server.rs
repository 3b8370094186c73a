//! A model hub on loopback.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

/// What goes wrong with one request for a file of weights.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    HangUpAfter(usize),
    Stall,
    Status(u16),
    /// HTTP 429, with so many seconds to wait.
    Busy(u32),
    IgnoreRange,
    FlipByte,
    AddByte,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) files: BTreeMap<String, Vec<u8>>,
    pub(super) faults: VecDeque<Fault>,
    pub(super) token: Option<&'static str>,
    /// The path of each request, and the first byte that it asked for.
    pub(super) requests: Vec<(String, usize)>,
    stalled: Vec<TcpStream>,
}

pub(super) struct Server {
    pub(super) endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub(super) fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State::default()));
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            listener
                .incoming()
                .for_each(|stream| shared.lock().unwrap().answer(stream.unwrap()));
        });
        Self { endpoint, state }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes))
}

fn sha1(bytes: &[u8]) -> String {
    hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes))
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl State {
    pub(super) fn commit(&self) -> String {
        sha1(format!("{:?}", self.files).as_bytes())
    }

    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head[0].split(' ').nth(1).unwrap();
        let header = |start| head.iter().find_map(|line| line.strip_prefix(start));
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let start = range.map_or(0, |(first, _)| first.parse().unwrap());
        let last = range.and_then(|(_, last)| last.parse::<usize>().ok());
        self.requests.push((path.into(), start));

        let mut send = |status: u16, headers: &str, body: &[u8], sent: usize| {
            let length = body.len();
            let head = format!("HTTP/1.1 {status} X\r\n{headers}content-length: {length}\r\n");
            let message = [
                head.as_bytes(),
                b"connection: close\r\n\r\n",
                &body[..sent.min(length)],
            ];
            let _ = stream.write_all(&message.concat());
        };
        const ALL: usize = usize::MAX;
        let commit = self.commit();
        if header("authorization: Bearer ") != self.token {
            send(401, "", b"", ALL);
        } else if path == "/api/models/own/model/revision/main" {
            send(200, "", json!({"sha": commit}).to_string().as_bytes(), ALL);
        } else if path.starts_with(&format!("/api/models/own/model/tree/{commit}?")) {
            let (link, page) = self.page(path.ends_with("cursor=2"));
            send(200, link, page.as_bytes(), ALL);
        } else if let Some(name) = path.strip_prefix(&format!("/own/model/resolve/{commit}/")) {
            let mut body = self.files[&name.replace("%20", " ")].clone();
            let fault = if is_weights(name) {
                self.faults.pop_front()
            } else {
                None
            };
            let start = if fault == Some(Fault::IgnoreRange) {
                0
            } else {
                start
            };
            // Like the hub with its largest files.
            let Some(last) = last else {
                return send(400, "", b"", ALL);
            };
            let range = format!("content-range: bytes {start}-{last}/{}\r\n", body.len());
            let is_part = fault != Some(Fault::IgnoreRange);
            if is_part {
                body.truncate(last + 1);
            }
            let mut sent = ALL;
            match fault {
                Some(Fault::Status(status)) => return send(status, "", b"", ALL),
                Some(Fault::Busy(seconds)) => {
                    return send(429, &format!("retry-after: {seconds}\r\n"), b"", ALL);
                }
                Some(Fault::HangUpAfter(bytes)) => sent = bytes,
                Some(Fault::Stall) => sent = 0,
                Some(Fault::FlipByte) => body[start] ^= 1,
                Some(Fault::AddByte) => body.push(0),
                Some(Fault::IgnoreRange) | None => {}
            }
            send(
                if is_part { 206 } else { 200 },
                &range,
                &body[start..],
                sent,
            );
            if fault == Some(Fault::Stall) {
                self.stalled.push(stream);
            }
        } else {
            send(404, "", b"", ALL);
        }
    }

    /// The listing comes in two pages.
    fn page(&self, second: bool) -> (&'static str, String) {
        let mut entries = Vec::from_iter(self.files.iter().map(|(name, bytes)| {
            let lfs = is_weights(name).then(|| json!({"oid": sha256(bytes)}));
            json!({"type": "file", "path": name, "oid": sha1(bytes), "size": bytes.len(), "lfs": lfs})
        }));
        let later = entries.split_off(entries.len() / 2);
        if second {
            return ("", json!(later).to_string());
        }
        (
            "link: </elsewhere?cursor=2>; rel=\"next\"\r\n",
            json!(entries).to_string(),
        )
    }
}
