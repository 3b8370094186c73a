//! Small schemas that are costly: each gives a grammar or an error, and soon.

use super::*;
use crate::styles::tests::families::Family;

/// `d0` is `link("#/$defs/d1")`, and so on.
fn chain(length: usize, link: impl Fn(&str) -> Value) -> Value {
    let mut definitions: Map<_, _> = (0..length)
        .map(|at| (format!("d{at}"), link(&format!("#/$defs/d{}", at + 1))))
        .collect();
    definitions.insert(format!("d{length}"), json!({"type": "object"}));
    json!({"$defs": definitions, "$ref": "#/$defs/d0"})
}

fn property(next: &str) -> Value {
    json!({"type": "object", "properties": {"a": {"$ref": next}}})
}

#[track_caller]
fn refused(json: Value, reason: &str) {
    let problem = for_format(json, true).err().expect("a refusal");
    assert!(problem.contains(reason), "{problem}");
}

#[test]
fn a_chain_of_references_is_followed_or_refused_at_any_length() {
    let array = |next: &str| json!({"type": "array", "items": {"$ref": next}});
    let union = |next: &str| json!({"anyOf": [{"$ref": next}, {"type": "null"}]});
    for length in [300, schema::MAX_LEVELS / 2 - 1] {
        let grammar = for_format(chain(length, property), true).unwrap();
        assert!(grammar.allows(r#"{"a": {"a": {}}}"#));
        assert!(!grammar.allows(r#"{"a": {"a": 1}}"#));
        let grammar = for_format(chain(length, array), true).unwrap();
        assert!(grammar.allows("[[[]]]"));
    }
    assert!(for_format(chain(300, union), true).unwrap().allows("{}"));
    let alias = |next: &str| json!({"$ref": next});
    assert!(for_format(chain(20_000, alias), true).unwrap().allows("{}"));
    refused(chain(20_000, property), "4096 levels");
    refused(chain(20_000, union), "4096 levels");
    refused(
        chain(200, |next| json!({"oneOf": [{"$ref": next}]})),
        "100 deep",
    );
}

#[test]
fn a_schema_that_doubles_at_each_reference_is_not_written_out() {
    let twice = |next: &str| {
        let inner = json!({"type": "object", "$ref": next});
        json!({"type": "object", "properties": {"a": inner, "b": inner}})
    };
    let grammar = for_format(chain(60, twice), true).unwrap();
    assert!(grammar.allows(r#"{"a": {"b": {}}}"#));
    assert!(!grammar.allows(r#"{"a": {"b": 1}}"#));
    let both = |next: &str| json!({"allOf": [{"$ref": next}, {"$ref": next}]});
    assert!(for_format(chain(60, both), true).unwrap().allows("{}"));
}

#[test]
fn products_and_wide_schemas_are_refused() {
    let either = |at| json!({"anyOf": [{"required": [format!("a{at}")]}, {"minProperties": 1}]});
    let product: Vec<_> = (0..40).map(either).collect();
    refused(json!({"allOf": product}), "200000 parts");
    let names = |count| (0..count).map(|at| (format!("p{at}"), json!(true)));
    let object = |count| Value::Object(names(count).collect());
    refused(json!({"properties": object(5000)}), "1024 properties");
    refused(
        json!({"properties": object(1000), "minProperties": 1}),
        "200000 parts",
    );
    refused(json!({"patternProperties": object(1000)}), "200000 parts");
    refused(json!({"anyOf": vec![true; 5000]}), "1024 branches");
    refused(json!({"prefixItems": vec![true; 5000]}), "1024 members");
    refused(json!({"const": vec![0; 300_000]}), "200000 parts");
    refused(json!({"allOf": vec![json!({"minimum": 1}); 300]}), "256");
    refused(json!({"minItems": u64::MAX}), "minItems");
}

#[test]
fn costly_patterns_are_refused() {
    let string = |pattern: String| json!({"type": "string", "pattern": pattern});
    refused(string("a?".repeat(100_000)), "4096 bytes");
    refused(string("(".repeat(1000) + &")".repeat(1000)), "nested");
    let many: Vec<_> = (0..1000).map(|at| string(format!("{at:4000}"))).collect();
    refused(json!({"anyOf": many}), "patterns");
}

#[test]
fn whatever_compiles_can_be_followed_on_a_small_stack() {
    let string = |pattern: String| json!({"type": "string", "pattern": pattern});
    for json in [
        string(format!("^{}$", "a?".repeat(2000))),
        string(format!("^{}{}$", "(a|".repeat(100), "b)*".repeat(100))),
        string("^((a{1000}){1000}){1000}$".into()),
        string("^.*a.{200}$".into()),
        json!({"type": "array", "minItems": 1 << 24, "maxItems": u64::MAX}),
        json!({"type": "number", "minimum": 5e-324, "maximum": f64::MAX}),
        json!({"type": "integer", "allOf": [{"multipleOf": 999_999_937}, {"multipleOf": 1e-9}]}),
        json!({"$ref": "#"}),
        json!({"anyOf": [{"$ref": "#"}]}),
        json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}),
    ] {
        let Ok(grammar) = for_format(json, true) else {
            continue;
        };
        let follow = move || {
            let mut answer = grammar.for_one_answer();
            for _ in 0..20 {
                let mut logits = [0.0; STOP as usize];
                let _ = answer.mask(&mut logits);
                match logits.iter().rposition(|logit| logit.is_finite()) {
                    Some(id) if answer.accept(id as u32).is_ok() => {}
                    _ => break,
                }
            }
        };
        let thread = thread::Builder::new().stack_size(1 << 20).spawn(follow);
        assert!(thread.unwrap().join().is_ok());
    }
}

#[test]
fn a_tool_may_have_a_long_chain_of_references() {
    let hermes = style(&Family::named("Hermes").template());
    let parameters = chain(schema::MAX_LEVELS / 2 - 2, property);
    let (_, grammar) = calls::compile(&hermes, &calls::demands(&parameters, true));
    let call =
        |a| format!(r#"<tool_call>{{"name": "edit", "arguments": {{"a": {a}}}}}</tool_call>"#);
    assert!(grammar.allows(&call("{'a': {}}")) && !grammar.allows(&call("1")));
}

#[test]
fn hundreds_of_tools_can_be_candidates_at_once() {
    let tool = |at| {
        let field = |of| {
            (
                format!("field_{}", (at + of) % 900),
                json!({"type": "string"}),
            )
        };
        let properties: Map<_, _> = (0..20).map(field).collect();
        let json =
            json!({"type": "object", "properties": properties, "additionalProperties": false});
        (format!("tool_{at}"), schema(json, true))
    };
    let mut demands = calls::demands(&json!({}), true);
    demands.tools = (0..512).map(tool).collect();
    let (_, grammar) = calls::compile(&style(&Family::named("Hermes").template()), &demands);
    let call = r#"{"arguments": {"field_30": "", "field_21": ""}, "name": "tool_20"}"#;
    assert!(grammar.allows(&format!("<tool_call>{call}</tool_call>")));
}
