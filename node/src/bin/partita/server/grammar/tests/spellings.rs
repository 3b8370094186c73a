//! However a call is spelt, if the parser reads it then the grammar allows it.

use std::slice::from_ref;

use super::{
    calls::{compile, demands},
    *,
};
use crate::styles::{
    Calls,
    tests::{
        families::{FAMILIES, Family},
        support::{arguments_in, question, read, rendered_calls},
    },
};

fn parameters() -> Value {
    let text = json!({"type": "string", "pattern": "^[a-z]$"});
    let item = json!({"type": "object", "required": ["x", "y"],
                      "properties": {"x": {"type": "boolean"}, "y": text}});
    let tuple = json!({"type": "array", "prefixItems": [item, {"enum": ["e", null]}, true, true]});
    json!({
        "type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": {"a": tuple, "b": {"type": "integer"}, "c": {"enum": ["f"]}},
    })
}

/// No property stands where the schema has it.
fn arguments() -> Value {
    json!({"c": "f", "b": 1, "a": [{"z": 2, "y": "q", "x": true}, null, "s"]})
}

/// Pairs of which a model may write either.
const SYNONYMS: [[&str; 2]; 8] = [
    ["true", "True"],
    ["null", "None"],
    ["\"s\"", "\"\\u0073\""],
    ["'s'", "'\\x73'"],
    ["\"arguments\"", "\"parameters\""],
    ["to=functions.", "to="],
    ["]}}", "]}, \"id\": \"1\"}"],
    [
        "{\"name\"",
        "{\"id\": \"1\", \"type\": \"function\", \"name\"",
    ],
];

/// Each text that differs from this one in one gap, one word's quotes, one synonym or one marker.
fn respellings(style: &Style, text: &str) -> Vec<String> {
    let mut texts = Vec::new();
    for (at, character) in text.char_indices() {
        let (before, from) = text.split_at(at);
        let after = &from[character.len_utf8()..];
        let in_word = |rest: &str| {
            before.ends_with(char::is_alphabetic) && rest.starts_with(char::is_alphabetic)
        };
        texts.extend((!in_word(from)).then(|| format!("{before} {from}")));
        if character.is_whitespace() {
            texts.push(format!("{before}\r\n\t{after}"));
            texts.extend((!in_word(after)).then(|| format!("{before}{after}")));
        }
    }
    let mut pairs: Vec<_> = SYNONYMS.map(|pair| pair.map(String::from)).into();
    let (keys, strings) = (
        ["name", "arguments", "a", "x", "z"],
        ["edit", "f", "q", "s"],
    );
    for word in keys.iter().chain(&strings) {
        for from in ["\"", "<|\"|>"].into_iter().filter(|it| text.contains(it)) {
            pairs.push([format!("{from}{word}{from}"), format!("'{word}'")]);
        }
        pairs.push([format!("'{word}'"), format!("\"{word}\"")]);
    }
    pairs.extend(keys.map(|key| [format!("\"{key}\":"), format!("{key}:")]));
    if let Calls::Inline(format) = style.calls {
        for part in [format.open, format.first, format.close] {
            pairs.extend(
                part[1..]
                    .iter()
                    .map(|other| [part[0], other].map(String::from)),
            );
        }
    }
    for [one, other] in &pairs {
        texts.extend([text.replacen(one, other, 1), text.replacen(other, one, 1)]);
    }
    texts.sort();
    texts.dedup();
    texts
}

#[test]
fn every_respelling_that_is_read_is_allowed() {
    let (parameters, arguments) = (parameters(), arguments());
    let mut demands = demands(&parameters, true);
    demands.preamble = true;
    let mut refused = Vec::new();
    for family in &FAMILIES {
        let style = style(&family.template());
        let (turn, grammar) = compile(&style, &demands);
        let rendered = rendered_calls(&style, &parameters, from_ref(&arguments));
        // The parser skips an id, and so any misspelling of it.
        let rendered = rendered.replace(r#", "id": "call00000""#, "");
        let text = grammar.longest_answer(rendered.split('§').next().unwrap());
        let expected = read(&turn, [text]);
        assert_eq!(arguments_in(&expected), from_ref(&arguments), "{rendered}");
        let mut texts = respellings(&style, text);
        texts.retain(|text| {
            let events = read(&turn, [&**text]);
            events.len() == expected.len() && arguments_in(&events) == from_ref(&arguments)
        });
        assert!(texts.len() > 20, "{}", family.name);
        texts.retain(|text| grammar.longest_answer(text) != text);
        refused.extend(texts);
    }
    assert!(refused.is_empty(), "{}", refused.join("\n\n"));
}

/// Whether each value is allowed, and read, as a parameter with this schema.
#[track_caller]
fn check(schema: Value, families: &[&str], valid: &[Value], invalid: &[Value]) {
    let parameters = json!({"type": "object", "properties": {"a": schema}});
    for family in families {
        let style = style(&Family::named(family).template());
        let (turn, grammar) = compile(&style, &demands(&parameters, true));
        for value in valid.iter().chain(invalid) {
            let calls = [json!({"a": value})];
            let rendered = rendered_calls(&style, &parameters, &calls);
            let read = arguments_in(&read(&turn, [grammar.longest_answer(&rendered)]));
            assert_eq!(read == calls, valid.contains(value), "{family}: {value}");
        }
    }
}

const NOTATIONS: &[&str] = &["Hermes", "Harmony", "Seed-OSS", "Gemma 4"];

#[test]
fn constants_tuples_and_lengths_hold_in_every_notation() {
    let constant = json!({"enum": [{"p": [1, "it's"], "q": null}, 2]});
    let valid = [json!({"q": null, "p": [1, "it's"]}), json!(2)];
    check(constant, NOTATIONS, &valid, &[json!({"q": null}), json!(3)]);

    let short = json!({"type": "string", "minLength": 1, "maxLength": 2});
    let tuple = json!({"type": "array", "prefixItems": [short, {"type": "integer"}],
                       "items": false, "minItems": 1});
    let invalid = [json!([]), json!([""]), json!(["abc"]), json!(["a", 1, 1])];
    check(
        tuple,
        NOTATIONS,
        &[json!(["\n'"]), json!(["é", 1])],
        &invalid,
    );

    let word = json!({"enum": ["a", "bb"], "minLength": 2});
    let list = json!({"type": "array", "items": word, "maxItems": 2});
    let invalid = [json!(["a"]), json!(["bb", "bb", "bb"])];
    check(list, NOTATIONS, &[json!([]), json!(["bb", "bb"])], &invalid);
}

#[test]
fn json_keeps_its_order_where_a_rule_needs_it() {
    let map = json!({"type": "object", "additionalProperties": false, "minProperties": 1,
                     "patternProperties": {"^x": {"type": "integer"}}});
    let invalid = [json!({}), json!({"y": 1})];
    check(map, &["Hermes", "GLM"], &[json!({"x1": 1})], &invalid);
}

#[test]
fn free_text_may_speak_of_its_closing_tag() {
    let text = json!("Write </parameter> last, or\n</parameter>\nfirst.");
    check(json!({"type": "string"}), &["Qwen3-Coder"], &[text], &[]);
}

#[test]
fn an_unlisted_key_cannot_spell_a_listed_one() {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let hermes = style(&Family::named("Hermes").template());
    let (_, grammar) = compile(&hermes, &demands(&parameters, true));
    let call =
        |key| format!(r#"<tool_call>{{"name": "edit", "arguments": {{{key}: ""}}}}</tool_call>"#);
    assert!(grammar.allows(&call("'b'")));
    for key in ["a", "a ", "'a'", r#""a""#, r#""\u0061""#] {
        assert!(!grammar.allows(&call(key)), "{key}");
    }
}

#[test]
fn a_strict_one_of_must_be_exclusive_in_every_notation() {
    let either = json!({"oneOf": [{"type": "integer"}, {"type": "number"}]});
    let parameters = json!({"type": "object", "properties": {"a": either}});
    for family in NOTATIONS {
        let style = style(&Family::named(family).template());
        let turn = style.prepare(&mut question(&parameters)).unwrap();
        let grammars = Grammars::new(style.tokenizer.len(), &[STOP], &style).unwrap();
        let problem = grammars.compile(&demands(&parameters, true), Some(&turn));
        assert!(problem.err().unwrap().contains("oneOf"), "{family}");
    }
}
