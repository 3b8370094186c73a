//! Bad requests, bad clients and the end of a server.

use std::net::TcpStream;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_bad_request_is_told_what_is_wrong() {
    let server = Server::serve("");
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    for (settings, named) in [
        (json!({"messages": []}), "at least one message"),
        (
            json!({"messages": [{"role": "wizard", "content": ""}]}),
            "messages[0]",
        ),
        (json!({"messages": image}), "image_url"),
        (
            json!({"messages": [{"role": "user", "content": "x".repeat(600)}]}),
            "context",
        ),
        (json!({"temperature": -1}), "temperature"),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"max_tokens": 0}), "max_tokens"),
        (json!({"n": 129}), "at most 128"),
        (json!({"logit_bias": {"96": 1}}), "logit_bias"),
        (json!({"top_logprobs": 2}), "logprobs must be true"),
        (json!({"mirostat": 2}), "mirostat"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (
            json!({"tools": [{"type": "function", "function": {"name": "a\"b"}}]}),
            "tools[0]",
        ),
    ] {
        let (status, reply) = server.chat(&question(1, settings)).json();
        assert_eq!(
            (status, &reply["error"]["type"]),
            (400, &json!("invalid_request_error"))
        );
        assert!(
            reply["error"]["message"].as_str().unwrap().contains(named),
            "{reply}"
        );
    }
    let harmless =
        json!({"mirostat": 0, "user": "u", "top_k": -1, "seed": -5, "stop": null, "tools": []});
    assert_eq!(server.chat(&question(1, harmless)).json().0, 200);
    assert_eq!(
        server.send("POST", CHAT, &"[".repeat(100_000)).json().0,
        400
    );
    assert_eq!(
        server
            .send("POST", CHAT, &" ".repeat((16 << 20) + 1))
            .json()
            .0,
        413
    );
    assert_eq!(
        (server.get(CHAT).0, server.get("/v1/embeddings").0),
        (405, 404)
    );
    assert_eq!(server.metric(r#"responses_total{status="413"}"#), 1.0);
}

#[test]
fn only_health_is_open_without_the_key() {
    let mut server = Server::serve("--api-key secret");
    for (sent, status) in [
        ("", 401),
        ("Bearer secre", 401),
        ("secret", 401),
        ("bearer secret", 200),
    ] {
        server.headers = format!("Authorization: {sent}\r\n");
        assert_eq!(server.chat(&question(1, json!({}))).json().0, status);
        let statuses = ["/v1/models", "/metrics", "/health"].map(|path| server.get(path).0);
        assert_eq!(statuses, [status, status, 200]);
    }
}

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let server = Server::serve("--max-sequences 1 --max-queue 127");
    for stream in [true, false] {
        let before = server.metric("generated_tokens_total");
        let greedy = server.chat(&question(480, json!({"n": 128, "stream": stream})));
        wait_until("the queue is full", || {
            server.metric("requests_waiting") > 100.0
        });
        let (status, reply) = server.chat(&question(1, json!({"n": 64}))).json();
        assert_eq!(
            (status, &reply["error"]["code"]),
            (429, &json!("queue_full"))
        );
        drop(greedy);
        server.wait_until_idle();
        assert!(server.metric("generated_tokens_total") - before < 64.0 * 480.0);
        assert_eq!(server.chat(&question(1, json!({"n": 64}))).json().0, 200);
    }
}

#[test]
fn a_client_that_stops_reading_is_dropped() {
    let server = Server::serve("--client-timeout 1 --max-sequences 1");
    let bulky = json!({"n": 128, "stream": true, "logprobs": true, "top_logprobs": 20});
    let asleep = server.chat(&question(480, bulky)).begun();
    server.wait_until_idle();
    assert!(server.metric("generated_tokens_total") < 128.0 * 480.0);
    assert!(!asleep.finish().1.contains("[DONE]"));
}

#[test]
fn sigterm_finishes_what_has_begun_and_takes_no_more() {
    let mut server = Server::serve("--max-sequences 1");
    let stream = server.chat(&streamed(300, 4)).begun();
    signal("TERM", server.process.0.id());
    wait_until("it stops listening", || {
        TcpStream::connect(&server.address).is_err()
    });
    assert_eq!(stream.streamed_tokens(), 1200);
    assert!(server.process.0.wait().unwrap().success());
}
