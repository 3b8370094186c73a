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
        (json!({"max_tokens": 1.5}), "max_tokens"),
        (json!({"stop_token_ids": [96]}), "stop_token_ids"),
        (json!({"guided_regex": "a+"}), "guided_regex"),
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
fn a_template_may_replace_the_models_own() {
    let workspace = Workspace::new();
    workspace.write("own.jinja", "Q: {{ messages[0].content }}");
    workspace.write("broken.jinja", "{% if %}");
    let serve = |template| format!("serve --listen 127.0.0.1:0 --chat-template {template}");
    let refusal = workspace.partita(&serve("broken.jinja")).output().unwrap();
    assert!(
        String::from_utf8(refusal.stderr)
            .unwrap()
            .contains("template")
    );
    assert_eq!(refusal.status.code(), Some(1));
    let server = Server::start(workspace, &serve("own.jinja"));
    let (_, reply) = server.chat(&question(1, json!({}))).json();
    assert_eq!(reply["usage"]["prompt_tokens"], "Q: Hello".len());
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
        assert_eq!(server.get("/status").0, status);
    }
}

#[test]
fn only_the_named_origins_may_call_from_a_page() {
    for (flags, origin, allowed) in [
        ("", "http://a.test", None),
        (
            "--cors-origin http://a.test/",
            "http://a.test",
            Some("http://a.test"),
        ),
        ("--cors-origin http://a.test", "http://b.test", None),
        ("--cors-origin *", "http://b.test", Some("*")),
    ] {
        let mut server = Server::serve(&format!("--api-key secret {flags}"));
        server.headers = format!("Origin: {origin}\r\nAccess-Control-Request-Method: POST\r\n");
        // A preflight has no key, and a page must be able to read a refusal.
        for method in ["OPTIONS", "POST"] {
            let granted = server
                .send(method, CHAT, "")
                .header("access-control-allow-origin");
            assert_eq!(granted.as_deref(), allowed);
        }
    }
}

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let server = Server::serve("--max-sequences 1 --max-queue 0");
    for stream in [true, false] {
        let before = server.metric("generated_tokens_total");
        let greedy = server.chat(&question(480, json!({"n": 128, "stream": stream})));
        wait_until("it runs", || server.metric("requests_running") > 0.0);
        let (status, reply) = server.chat(&question(1, json!({}))).json();
        assert_eq!(
            (status, &reply["error"]["code"]),
            (429, &json!("queue_full"))
        );
        drop(greedy);
        server.wait_until_idle();
        assert!(server.metric("generated_tokens_total") - before < 64.0 * 480.0);
        assert_eq!(server.chat(&question(1, json!({}))).json().0, 200);
        // The metrics follow the answer, and the next turn must not take this request for its own.
        server.wait_until_idle();
    }
}

#[test]
fn the_choices_of_a_request_take_one_place_and_keep_nobody_waiting() {
    let server = Server::serve("--max-sequences 4 --max-queue 10");
    assert_eq!(server.chat(&streamed(2, 128)).streamed_tokens(), 256);
    let _greedy = server.chat(&question(480, json!({"n": 128})));
    wait_until("it is queued", || server.metric("requests_waiting") > 120.0);
    assert_eq!(server.chat(&question(1, json!({}))).json().0, 200);
    assert!(server.metric("requests_waiting") > 64.0);
}

#[test]
#[cfg(target_os = "linux")]
fn what_cannot_fit_is_refused_before_it_takes_memory() {
    let server = Server::serve("");
    let text = "a b ".repeat((4 << 20) - 100);
    let lists = format!("[{}[5]]", "[5],".repeat((4 << 20) - 100));
    let message = format!(r#"[{{"role": "user", "content": "{text}"}}]"#);
    let echoed = format!("[{}5]", "5,".repeat(1 << 19));
    let requests = [
        (
            "/v1/responses",
            format!(r#"{{"input": "", "metadata": {echoed}}}"#),
            413,
        ),
        ("/v1/completions", format!(r#"{{"prompt": {lists}}}"#), 413),
        ("/v1/completions", format!(r#"{{"prompt": "{text}"}}"#), 400),
        ("/v1/messages", format!(r#"{{"messages": {message}}}"#), 400),
        ("/v1/responses", format!(r#"{{"input": {message}}}"#), 400),
    ];
    let sent = requests.map(|(path, body, status)| (server.send("POST", path, &body), status));
    assert_eq!(server.get("/health").0, 200);
    for (pending, expected) in sent {
        let (status, reply) = pending.json();
        assert_eq!(status, expected, "{reply}");
    }
    let facts = std::fs::read_to_string(format!("/proc/{}/status", server.process.0.id())).unwrap();
    let peak = facts.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kilobytes: u64 = peak.unwrap().trim_end_matches("kB").trim().parse().unwrap();
    assert!(kilobytes < 512 << 10, "{kilobytes} kB");
}

#[test]
fn a_body_that_stops_short_or_is_far_too_long_is_not_waited_for() {
    let server = Server::serve("--client-timeout 1");
    for (length, status, code) in [(10, 408, "timeout"), (1 << 30, 413, "request_too_large")] {
        let head = format!("POST {CHAT} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n");
        let (given, reply) = server.send_raw(&head).json();
        assert_eq!((given, &reply["error"]["code"]), (status, &json!(code)));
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
