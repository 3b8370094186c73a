//! A schema of any size gets an answer or a 400, and harms no other request.

use serde_json::{Map, Value, json};

use crate::harness::*;

/// `d0` has a property that refers to `d1`, and so on.
fn chain_of_references(length: usize) -> Value {
    let link = |at: usize| {
        let next = json!({"$ref": format!("#/$defs/d{}", at + 1)});
        let object = json!({"type": "object", "properties": {"a": next}});
        (format!("d{at}"), object)
    };
    let mut definitions: Map<_, _> = (0..length).map(link).collect();
    definitions.insert(format!("d{length}"), json!({"type": "null"}));
    let schema = json!({"$defs": definitions, "$ref": "#/$defs/d0"});
    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
    question(4, json!({"response_format": format, "ignore_eos": false}))
}

#[test]
fn a_server_outlives_a_chain_of_references() {
    let server = Server::serve("");
    for (length, expected) in [(300, 200), (2000, 200), (50_000, 400), (1, 200)] {
        let (status, reply) = server.chat(&chain_of_references(length)).json();
        assert_eq!(status, expected, "{reply}");
    }
}

#[test]
fn a_batch_outlives_a_chain_of_references() {
    let workspace = Workspace::new();
    let line = |length: usize| {
        let (id, body) = (length.to_string(), chain_of_references(length));
        json!({"custom_id": id, "method": "POST", "url": CHAT, "body": body}).to_string()
    };
    workspace.write("in.jsonl", [300, 50_000].map(line).join("\n"));
    let mut batch = workspace.partita("batch --input in.jsonl --output out.jsonl");
    assert!(batch.output().unwrap().status.success());
    let results = std::fs::read_to_string(workspace.path("out.jsonl")).unwrap();
    assert_eq!(results.lines().count(), 2);
    for line in results.lines() {
        let result: Value = serde_json::from_str(line).unwrap();
        assert_eq!(result["error"].is_null(), result["custom_id"] == "300");
    }
}

#[test]
fn a_format_that_is_not_strict_is_enforced_as_far_as_it_can_be() {
    let server = Server::serve("");
    for (strict, expected) in [(true, 400), (false, 200)] {
        let schema = json!({"type": "array", "uniqueItems": true});
        let named = json!({"name": "a", "schema": schema, "strict": strict});
        let format = json!({"type": "json_schema", "json_schema": named});
        let body = question(4, json!({"response_format": format, "ignore_eos": false}));
        assert_eq!(server.chat(&body).json().0, expected);
    }
}
