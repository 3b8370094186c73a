//! A tiny checkpoint, the real binary, and a client that can misbehave.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const CHAT: &str = "/v1/chat/completions";
const PATIENCE: Duration = Duration::from_secs(240);

/// A folder to work in, with a checkpoint in `model`.
pub(crate) struct Workspace(TempDir);

impl Workspace {
    pub(crate) fn new() -> Self {
        let workspace = Self(TempDir::new().unwrap());
        let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests");
        fs::create_dir(workspace.path("model")).unwrap();
        for (from, to) in [
            ("fixtures/tiny/granitemoe/config.json", "config.json"),
            (
                "fixtures/tiny/granitemoe/model.safetensors",
                "model.safetensors",
            ),
            ("openai/checkpoint/tokenizer.json", "tokenizer.json"),
            ("openai/checkpoint/qwen.jinja", "chat_template.jinja"),
        ] {
            fs::copy(tests.join(from), workspace.path("model").join(to)).unwrap();
        }
        workspace
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn partita(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_partita"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path());
        command.args(["--model", "model", "--device", "cpu", "--threads", "1"]);
        // With glibc's arena for each thread, memory would also depend on how many threads have run.
        command.env("MALLOC_ARENA_MAX", "1");
        command.env_remove("PARTITA_API_KEY").env_remove("RUST_LOG");
        command
            .env("XDG_CACHE_HOME", self.path("cache"))
            .env("HOME", self.path("home"));
        command
    }
}

/// A child that does not outlive its test.
pub(crate) struct Process(pub(crate) Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) address: String,
    /// Sent with every request.
    pub(crate) headers: String,
    pub(crate) workspace: Workspace,
}

impl Server {
    pub(crate) fn serve(flags: &str) -> Self {
        Self::start(
            Workspace::new(),
            &format!("serve --listen 127.0.0.1:0 {flags}"),
        )
    }

    pub(crate) fn start(workspace: Workspace, arguments: &str) -> Self {
        let child = workspace
            .partita(arguments)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut process = Process(child);
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap())
            .read_line(&mut line)
            .unwrap();
        let address = line
            .trim()
            .strip_prefix("listening on http://")
            .expect("no address")
            .into();
        Self {
            process,
            address,
            headers: String::new(),
            workspace,
        }
    }

    /// HTTP/1.0, so that a reply is simply all that comes until the connection closes.
    pub(crate) fn send(&self, method: &str, path: &str, body: &str) -> Pending {
        let head = format!("{method} {path} HTTP/1.0\r\n{}", self.headers);
        self.send_raw(&format!(
            "{head}Content-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub(crate) fn send_raw(&self, request: &str) -> Pending {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        Pending {
            stream: BufReader::new(stream),
            seen: String::new(),
        }
    }

    pub(crate) fn chat(&self, body: &Value) -> Pending {
        self.send("POST", CHAT, &body.to_string())
    }

    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        self.send("GET", path, "").finish()
    }

    #[track_caller]
    pub(crate) fn metric(&self, name: &str) -> f64 {
        let (text, name) = (self.get("/metrics").1, format!("partita_{name} "));
        let value = text.lines().find_map(|line| line.strip_prefix(&name));
        value
            .unwrap_or_else(|| panic!("no {name} in {text}"))
            .parse()
            .unwrap()
    }

    pub(crate) fn wait_until_idle(&self) {
        let levels = ["requests_running", "requests_waiting", "kv_pages_used"];
        wait_until("the server is idle", || {
            levels.iter().all(|name| self.metric(name) == 0.0)
        });
    }
}

pub(crate) struct Pending {
    stream: BufReader<TcpStream>,
    seen: String,
}

impl Pending {
    /// Reads up to the first token of a stream.
    pub(crate) fn begun(mut self) -> Self {
        while !self.seen.contains(r#""delta":{"content""#) {
            assert!(
                self.stream.read_line(&mut self.seen).unwrap() > 0,
                "{}",
                self.seen
            );
        }
        self
    }

    pub(crate) fn finish(mut self) -> (u16, String) {
        self.stream.read_to_string(&mut self.seen).unwrap();
        let (head, body) = self.seen.split_once("\r\n\r\n").unwrap();
        (
            head.split(' ').nth(1).unwrap().parse().unwrap(),
            body.into(),
        )
    }

    pub(crate) fn header(self, name: &str) -> Option<String> {
        let (mut lines, name) = (self.stream.lines(), format!("{name}: "));
        lines.find_map(|line| line.unwrap().strip_prefix(&name).map(String::from))
    }

    pub(crate) fn json(self) -> (u16, Value) {
        let (status, body) = self.finish();
        (status, serde_json::from_str(&body).unwrap())
    }

    /// The number of tokens in a stream, which has to end properly.
    pub(crate) fn streamed_tokens(self) -> u64 {
        let (_, body) = self.finish();
        let mut events = body
            .lines()
            .rev()
            .filter_map(|line| line.strip_prefix("data: "));
        assert_eq!(events.next(), Some("[DONE]"));
        let last: Value = serde_json::from_str(events.next().unwrap()).unwrap();
        last["usage"]["completion_tokens"].as_u64().unwrap()
    }
}

/// A chat that is answered with exactly so many tokens, and then any other `settings`.
pub(crate) fn question(tokens: u64, settings: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let mut body =
        json!({"messages": messages, "max_tokens": tokens, "ignore_eos": true, "seed": 0});
    body.as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    body
}

pub(crate) fn streamed(tokens: u64, choices: u64) -> Value {
    question(
        tokens,
        json!({"n": choices, "stream": true, "stream_options": {"include_usage": true}}),
    )
}

pub(crate) fn signal(name: &str, process: u32) {
    let kill = Command::new("sh")
        .args(["-c", &format!("kill -s {name} {process}")])
        .status();
    assert!(kill.unwrap().success());
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep(Duration::from_millis(10));
    }
}
