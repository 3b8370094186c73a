//! Many clients, and a rank that dies under them.

use std::{ops::Range, thread};

use serde_json::json;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::harness::*;

const CLIENTS: usize = 8;

fn processes() -> System {
    let mut system = System::new().unwrap();
    let memory = ProcessRefreshKind::nothing().with_memory().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, memory);
    system
}

/// Of every six requests, one is cancelled and one is malformed.
fn send_mixed(server: &Server, number: u64) {
    // Prompts recur, or the tokenizer would go on filling its cache of 10,000 words.
    let text = format!("{} {}", "Hello ".repeat(number as usize % 7), number % 5);
    let messages = json!([{"role": "user", "content": text}]);
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"enum": [number]}}});
    match number % 12 {
        0 => drop(server.chat(&streamed(400, 2)).begun()),
        6 => drop(server.chat(&question(400, json!({"messages": messages})))),
        1 => assert_eq!(server.send("POST", CHAT, "{\"messages\": [").json().0, 400),
        7 => assert_eq!(server.chat(&question(4, json!({"top_p": 7}))).json().0, 400),
        2 | 8 => assert_eq!(server.chat(&streamed(3, 2)).streamed_tokens(), 6),
        3 => {
            let body = json!({"messages": messages, "response_format": schema, "reasoning_effort": "none"});
            let (_, reply) = server.chat(&body).json();
            let answer = reply["choices"][0]["message"]["content"].as_str().unwrap();
            assert_eq!(answer.trim(), number.to_string());
        }
        4 | 10 => {
            let body = json!({"prompt": text, "max_tokens": 3, "logprobs": 2}).to_string();
            assert_eq!(server.send("POST", "/v1/completions", &body).json().0, 200);
        }
        _ => assert_eq!(
            server
                .chat(&question(4, json!({"messages": messages})))
                .json()
                .0,
            200
        ),
    }
}

#[test]
fn two_thousand_requests_leave_memory_flat_and_every_page_free() {
    let server = Server::serve("--kv-memory 1MiB");
    let memory_after = |requests: Range<u64>| {
        thread::scope(|scope| {
            for client in 0..CLIENTS {
                let own = requests.clone().skip(client).step_by(CLIENTS);
                scope.spawn(|| own.for_each(|number| send_mixed(&server, number)));
            }
        });
        server.wait_until_idle();
        processes()
            .process(Pid::from_u32(server.process.0.id()))
            .unwrap()
            .memory()
    };
    let (warm, last) = (memory_after(0..500), memory_after(500..2000));
    println!("{warm} bytes after 500 requests, {last} after 2,000");
    // The allocator takes about a megabyte more to settle.
    assert!(last < warm + (2 << 20));
    assert_eq!(server.metric(r#"responses_total{status="400"}"#), 334.0);
}

#[test]
fn eight_streams_outlive_a_rank() {
    let workspace = Workspace::new();
    workspace.write(
        "cluster.toml",
        r#"
        job = { kind = "serve", listen = "127.0.0.1:0" }
        rank = [
            { name = "here", share = 1 },
            { name = "helper", start = "process", device = "cpu", threads = 1, share = 1 },
        ]"#,
    );
    let server = Server::start(workspace, "launch cluster.toml");
    assert!(server.get("/health").1.contains(r#""status":"healthy""#));
    let (system, parent) = (processes(), Pid::from_u32(server.process.0.id()));
    let rank = system
        .processes()
        .values()
        .find(|process| process.parent() == Some(parent));

    let streams: Vec<_> = (0..8).map(|_| server.chat(&streamed(480, 1))).collect();
    let streams: Vec<_> = streams.into_iter().map(Pending::begun).collect();
    assert!(rank.unwrap().kill());
    assert_eq!(server.metric("requests_running"), 8.0);
    assert!(server.metric(r#"rank_exchanges_total{rank="helper"}"#) > 0.0);
    for stream in streams {
        assert_eq!(stream.streamed_tokens(), 480);
    }
    assert_eq!(server.metric("failovers_total"), 1.0);
    server.wait_until_idle();
}
