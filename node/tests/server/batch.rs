//! Batch files, whole and interrupted.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use crate::harness::*;

const BATCH: &str = "batch --input in.jsonl --output out.jsonl";

fn request(id: usize, tokens: u64) -> String {
    let body = question(tokens, json!({"seed": id}));
    json!({"custom_id": format!("r{id}"), "method": "POST", "url": CHAT, "body": body}).to_string()
}

fn with_requests(count: usize, tokens: u64) -> Workspace {
    let workspace = Workspace::new();
    workspace.write(
        "in.jsonl",
        (0..count)
            .map(|id| request(id, tokens) + "\n")
            .collect::<String>(),
    );
    workspace
}

/// Standard error, once the command has exited with `code`.
#[track_caller]
fn run(workspace: &Workspace, arguments: &str, code: i32) -> String {
    let output = workspace.partita(arguments).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{errors}");
    errors
}

/// Each input line's result, of which there must be only one.
fn results(workspace: &Workspace, name: &str) -> BTreeMap<usize, Value> {
    let mut results = BTreeMap::new();
    for line in fs::read_to_string(workspace.path(name)).unwrap().lines() {
        let result: Value = serde_json::from_str(line).unwrap();
        let number = result["id"].as_str().unwrap()["batch_req_".len()..]
            .parse()
            .unwrap();
        assert!(
            results.insert(number, result).is_none(),
            "line {number} is doubled"
        );
    }
    results
}

#[test]
fn bad_lines_are_reported_and_the_rest_is_answered() {
    let workspace = Workspace::new();
    let elsewhere = request(2, 2).replace("chat/completions", "embeddings");
    let lines = [
        request(0, 2),
        " ".into(),
        "{oops".into(),
        request(0, 2),
        elsewhere,
        request(3, 0),
        request(4, 2),
    ];
    workspace.write("in.jsonl", format!("\u{feff}{}", lines.join("\r\n")));
    let errors = run(&workspace, BATCH, 0);
    let results = results(&workspace, "out.jsonl");
    assert_eq!(
        results.keys().copied().collect::<Vec<_>>(),
        [1, 3, 4, 5, 6, 7]
    );
    for (line, cause) in [
        (3, "JSON"),
        (4, "line 1 has the same"),
        (5, "url"),
        (6, "max_tokens"),
    ] {
        let message = results[&line]["error"]["message"].as_str().unwrap();
        assert!(message.contains(cause) && errors.contains(&format!("line {line}: {message}")));
    }
    for (line, id) in [(1, "r0"), (7, "r4")] {
        assert_eq!(results[&line]["custom_id"], id);
        assert_eq!(
            results[&line]["response"]["body"]["usage"]["completion_tokens"],
            2
        );
    }
}

#[test]
fn a_json_list_is_named_as_the_mistake() {
    let workspace = Workspace::new();
    workspace.write("in.jsonl", format!("[{}]", request(0, 2)));
    workspace.partita(BATCH).output().unwrap();
    let result = results(&workspace, "out.jsonl")[&1].to_string();
    assert!(result.contains("on a line of its own"), "{result}");
}

#[test]
fn every_api_and_any_bytes_may_be_on_a_line() {
    let workspace = Workspace::new();
    let line =
        |url: &str, body: Value| json!({"custom_id": url, "url": url, "body": body}).to_string();
    let deep = (0..124).fold(json!(0), |inner, _| json!([inner]));
    let lines = [
        "\0\0\0\0".into(),
        line("/v1/messages", question(2, json!({}))),
        line(
            "/v1/responses",
            json!({"input": "Hi", "max_output_tokens": 2, "metadata": [deep]}),
        ),
        line("/v1/completions", json!(7)),
        format!("[{}0]", "[0],".repeat(1 << 20)),
        "a".repeat(17 << 20),
        request(0, 2),
    ];
    workspace.write("in.jsonl", lines.join("\n"));
    for earlier in [0, 7] {
        let output = workspace.partita(BATCH).output().unwrap();
        let summary =
            format!("3 answered and 4 failed in out.jsonl, of which {earlier} in earlier runs\n");
        assert_eq!(String::from_utf8(output.stdout).unwrap(), summary);
    }
}

#[test]
fn failed_lines_are_run_again_once_they_are_corrected() {
    let (workspace, retry) = (Workspace::new(), format!("{BATCH} --retry-failed"));
    let write = |lines: &[String]| workspace.write("in.jsonl", lines.join("\n"));
    write(&[request(0, 2), request(1, 0), "{oops".into()]);
    run(&workspace, BATCH, 0);
    let before = results(&workspace, "out.jsonl");
    write(&[request(1, 3), request(0, 2)]);
    assert!(run(&workspace, &retry, 1).contains("line 1 of in.jsonl is no longer"));
    assert_eq!(results(&workspace, "out.jsonl"), before);

    write(&[request(0, 2), request(1, 3), "{oops".into()]);
    assert!(run(&workspace, &retry, 0).contains("line 3"));
    assert_eq!(run(&workspace, BATCH, 0), "");
    let after = results(&workspace, "out.jsonl");
    assert_eq!((&after[&1], &after[&3]), (&before[&1], &before[&3]));
    assert_eq!(
        after[&2]["response"]["body"]["usage"]["completion_tokens"],
        3
    );
}

#[test]
fn a_killed_batch_resumes_with_nothing_lost_or_doubled() {
    let workspace = with_requests(60, 100);
    let output = || fs::read_to_string(workspace.path("out.jsonl")).unwrap_or_default();
    let first = Process(
        workspace
            .partita(&format!("{BATCH} --concurrency 2"))
            .spawn()
            .unwrap(),
    );
    wait_until("there are results", || output().lines().count() >= 3);
    drop(first);
    let kept = output();
    assert!(kept.lines().count() < 60);
    workspace.write(
        "out.jsonl",
        format!("{kept}{{\"id\":\"batch_req_60\",\"cust"),
    );
    run(&workspace, BATCH, 0);
    assert!(output().starts_with(&kept));
    assert!(results(&workspace, "out.jsonl").into_keys().eq(1..=60));
}

#[test]
fn an_output_is_only_continued_by_the_same_job() {
    let workspace = with_requests(2, 1);
    run(&workspace, BATCH, 0);
    let finished = fs::read(workspace.path("out.jsonl")).unwrap();
    for (file, from, to, refusal) in [
        ("in.jsonl", "Hello", "Hallo", "the input has changed"),
        (
            "model/config.json",
            "10000.0",
            "20000.0",
            "the model has changed",
        ),
        (
            "out.jsonl.state",
            "\"format\": 1",
            "\"format\": 2",
            "has format 2",
        ),
    ] {
        let original = fs::read_to_string(workspace.path(file)).unwrap();
        workspace.write(file, original.replace(from, to));
        assert!(run(&workspace, BATCH, 1).contains(refusal));
        workspace.write(file, original);
    }
    assert!(run(&workspace, &format!("{BATCH} --shard 1/2"), 1).contains("--shard has changed"));
    assert!(
        run(&workspace, &format!("{BATCH} --kv-format q8"), 1).contains("--kv-format has changed")
    );
    assert!(run(&workspace, "batch --input in.jsonl --output in.jsonl", 1).contains("exists"));
    run(&workspace, BATCH, 0);
    assert_eq!(fs::read(workspace.path("out.jsonl")).unwrap(), finished);
}

#[test]
fn shards_divide_a_file_from_flags_or_a_cluster_file() {
    let workspace = with_requests(5, 1);
    let job =
        r#"job = { kind = "batch", input = "in.jsonl", output = "even.jsonl", shard = "2/2" }"#;
    workspace.write(
        "cluster.toml",
        format!("{job}\nrank = [{{ name = \"here\" }}]"),
    );
    run(&workspace, &format!("{BATCH} --shard 1/2"), 0);
    run(&workspace, "launch cluster.toml", 0);
    assert!(results(&workspace, "out.jsonl").into_keys().eq([1, 3, 5]));
    assert!(results(&workspace, "even.jsonl").into_keys().eq([2, 4]));
    assert!(run(&workspace, &format!("{BATCH} --shard 0/2"), 2).contains("from 1 to N"));
}
