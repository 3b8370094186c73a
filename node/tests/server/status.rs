//! What a server says of itself.

use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};

use crate::harness::*;

fn status(server: &Server, flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_partita"));
    command.args(["status", "--server", &server.address]);
    command
        .args(flags.split_whitespace())
        .env_remove("PARTITA_API_KEY");
    command.output().unwrap()
}

/// A server that may still be loading, and the rest of its log.
fn logging(mut command: Command, workspace: Workspace) -> (Server, impl Iterator<Item = String>) {
    let mut process = Process(
        command
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let log = BufReader::new(process.0.stderr.take().unwrap());
    let mut log = log.lines().map(Result::unwrap);
    let first = log.next().unwrap();
    let address = first
        .split_whitespace()
        .find_map(|word| word.strip_prefix("http://"));
    let server = Server {
        process,
        address: address.expect(&first).into(),
        headers: String::new(),
        workspace,
    };
    (server, log)
}

#[test]
fn health_says_loading_until_the_model_is_there() {
    let (workspace, silent_hub) = (Workspace::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_partita"));
    command.args("serve --listen 127.0.0.1:0 --device cpu --model some/model".split(' '));
    command.env_clear().env("HOME", workspace.path("home"));
    command.env(
        "HF_ENDPOINT",
        format!("http://{}", silent_hub.local_addr().unwrap()),
    );
    let (server, _log) = logging(command, workspace);
    let (code, health) = server.send("GET", "/health", "").json();
    assert_eq!((code, &health["status"]), (503, &json!("loading")));
    assert_eq!(status(&server, "").stdout, b"loading\n");
}

#[test]
fn an_early_request_waits_and_an_unknown_parameter_is_logged_once() {
    let workspace = Workspace::new();
    let (server, log) = logging(workspace.partita("serve --listen 127.0.0.1:0"), workspace);
    for _ in 0..2 {
        let body = question(1, json!({"next_month": 1}));
        assert_eq!(server.chat(&body).json().0, 200);
    }
    drop(server);
    let log: Vec<_> = log.collect();
    for text in ["loaded model (granitemoe)", "next_month"] {
        assert_eq!(
            log.iter().filter(|line| line.contains(text)).count(),
            1,
            "{log:?}"
        );
    }
}

#[test]
fn health_names_the_cause_while_requests_fail() {
    let server = Server::serve("");
    server.workspace.write("model/model.safetensors", "");
    assert!(server.chat(&question(1, json!({}))).json().0 >= 500);
    wait_until("it says so", || server.get("/health").0 == 503);
    let (_, health) = server.send("GET", "/health", "").json();
    assert_eq!(health["status"], "unavailable");
    let problem = health["problem"].as_str().unwrap();
    assert!(problem.contains("model.safetensors"), "{problem}");
}

#[test]
fn status_shows_each_rank_and_its_share() {
    let server = Server::serve("--shares 1,3 --api-key secret --served-name tiny");
    let refusal = String::from_utf8(status(&server, "").stderr).unwrap();
    assert!(refusal.contains("--api-key"), "{refusal}");
    let text = String::from_utf8(status(&server, "--api-key secret").stdout).unwrap();
    assert!(
        text.starts_with("tiny: healthy") && text.matches("present").count() == 2,
        "{text}"
    );

    let report = status(&server, "--api-key secret --json").stdout;
    let report: Value = serde_json::from_slice(&report).unwrap();
    let [first, second] = [0, 1].map(|rank| report["ranks"][rank]["share"].as_f64().unwrap());
    assert!(
        first < second && (first + second - 1.0).abs() < 1e-9,
        "{report}"
    );
    assert_eq!(
        (&report["model"], &report["ranks"][1]["state"]),
        (&json!("tiny"), &json!("present"))
    );
}
