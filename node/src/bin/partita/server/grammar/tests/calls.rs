//! A grammar allows what the parser reads, and the parser reads what the grammar allows.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::styles::{
    Calls, Event,
    tests::{
        families::{FAMILIES, Family},
        round_trips::published,
        support::{arguments_in, example, is_parallel, question, read, rendered_calls},
    },
};

pub(super) fn demands(parameters: &Value, strict: bool) -> Demands {
    let other = schema(json!({"type": "object"}), false);
    let edit = schema(parameters.clone(), strict);
    Demands {
        format: None,
        tools: vec![("edit".into(), edit), ("edit_all".into(), other)],
        must_call: true,
        preamble: false,
        parallel: true,
    }
}

pub(super) fn compile(style: &Style, demands: &Demands) -> (Turn, Grammar) {
    let parameters = Value::Object(demands.tools[0].1.json.clone());
    let mut turn = style.prepare(&mut question(&parameters)).unwrap();
    turn.json_answer = demands.format.is_some();
    let grammars = Grammars::new(style.tokenizer.len(), &[STOP], style).unwrap();
    let grammar = grammars.compile(demands, Some(&turn)).unwrap();
    (turn, grammar)
}

impl Grammar {
    /// The longest start of `text` that is a whole answer.
    pub(super) fn longest_answer<'a>(&self, text: &'a str) -> &'a str {
        let (mut matcher, mut length) = (self.matcher.deep_clone(), 0);
        for (at, byte) in text.bytes().enumerate() {
            if matcher.consume_token(byte.into()).is_err() {
                break;
            }
            if matcher.is_accepting().unwrap() {
                length = at + 1;
            }
        }
        &text[..length]
    }
}

fn holds_calls_to_their_schema(style: &Style) {
    let [parameters, arguments] = example();
    let (turn, grammar) = compile(style, &demands(&parameters, true));
    let allowed = |calls: &[Value]| {
        let text = rendered_calls(style, &parameters, calls);
        arguments_in(&read(&turn, [grammar.longest_answer(&text)])) == calls
    };
    let calls = vec![arguments.clone(); 1 + usize::from(is_parallel(style))];
    assert!(
        allowed(&calls),
        "{}",
        rendered_calls(style, &parameters, &calls)
    );
    for (key, wrong) in [
        ("zip", json!("123456")),
        ("zip", json!("12a")),
        ("mode", json!("slow")),
        ("limit", json!("few")),
        ("items", json!([{"to": "x"}])),
        ("unlisted", json!(1)),
    ] {
        let mut arguments = arguments.clone();
        arguments[key] = wrong;
        assert!(!allowed(&[arguments]), "{key}");
    }
    assert!(!allowed(&[json!({"code": ""})]));
}

#[test]
fn every_format_holds_calls_to_their_schema() {
    for family in &FAMILIES {
        holds_calls_to_their_schema(&style(&family.template()));
    }
}

#[test]
#[ignore = "needs PARTITA_TEMPLATES, a folder of published templates"]
fn published_templates_write_calls_that_are_allowed() {
    let mut failed = Vec::new();
    for [name, template] in published() {
        let style = style(&template);
        let check = || holds_calls_to_their_schema(&style);
        let known = !matches!(style.calls, Calls::Unknown);
        if known && thread::scope(|scope| scope.spawn(check).join().is_err()) {
            failed.push(name);
        }
    }
    assert_eq!(failed, [""; 0]);
}

/// Follows a grammar at random, with no free text. `None` if that takes too long.
fn wander(grammar: &Grammar, random: &mut StdRng) -> Option<String> {
    let (mut answer, mut text) = (grammar.for_one_answer(), Vec::new());
    while text.len() < 700 {
        let mut logits = [0.0; STOP as usize + 1];
        let masked = answer.mask(&mut logits);
        assert_eq!(masked, Ok(()), "{}", String::from_utf8_lossy(&text));
        let allowed: Vec<_> = (0..=255)
            .filter(|&id| logits[usize::from(id)] == 0.0)
            .collect();
        if logits[STOP as usize] == 0.0 && (allowed.is_empty() || random.random_bool(0.5)) {
            return String::from_utf8(text).ok();
        }
        // In the reasoning.
        if allowed.len() > 200 {
            return None;
        }
        let next = *allowed.choose(random).unwrap();
        answer.accept(next.into()).unwrap();
        text.push(next);
    }
    None
}

#[test]
fn whatever_is_allowed_is_read_as_valid_calls() {
    let parameters = json!({
        "type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": {
            "a": {"type": "string", "pattern": "^[0-9<\"]{2}$"},
            "b": {"type": "array", "items": {"enum": [1, "x"]}, "minItems": 1, "maxItems": 2},
            "c": {"type": ["boolean", "null"]},
        },
    });
    let mut demands = demands(&parameters, true);
    demands.tools.pop();
    let mut random = StdRng::seed_from_u64(18);
    for family in &FAMILIES {
        let (turn, grammar) = compile(&style(&family.template()), &demands);
        let answers = (0..200).filter_map(|_| wander(&grammar, &mut random));
        assert_eq!(
            answers
                .take(8)
                .inspect(|answer| check_calls(&turn, answer))
                .count(),
            8
        );
    }
}

fn check_calls(turn: &Turn, answer: &str) {
    let events = read(turn, [answer]);
    let calls = arguments_in(&events);
    assert!(
        !calls.is_empty() && events.len() == 2 * calls.len(),
        "{answer:?}: {events:?}"
    );
    for call in calls {
        let (text, items) = (call["a"].as_str(), call["b"].as_array());
        let valid = text.is_some_and(|text| text.len() == 2)
            && items.is_some_and(|items| items.iter().all(|item| item == 1 || item == "x"))
            && (call["c"].is_boolean() || call["c"].is_null());
        assert!(valid, "{answer:?}: {call}");
    }
}

#[test]
fn a_tag_may_be_one_token_or_spelt_out() {
    let (tag, stray) = (STOP + 1, STOP + 2);
    let template = Family::named("Granite 3").template();
    let style = Style::of(&tokenizer(
        &["<|tool_call|>", "<|start_of_role|>"],
        &template,
    ));
    let mut demands = demands(&example()[0], true);
    (demands.must_call, demands.parallel) = (false, false);
    let (_, grammar) = compile(&style, &demands);
    let call = r#"{"arguments": {"code": "", "zip": "1"}, "name": "edit"}"#;
    let after_tag = |text: &str| {
        [tag]
            .into_iter()
            .chain(text.bytes().map(u32::from))
            .collect::<Vec<_>>()
    };
    assert!(grammar.allows_tokens(&after_tag(&format!("[{call}]"))));
    assert!(grammar.allows(&format!("Well.\n<tool_call>[{call}]")));
    assert!(grammar.allows("No <tool> is needed."));
    assert!(!grammar.allows_tokens(&after_tag(&format!("[{call}, {call}]"))));
    assert!(!grammar.allows(r#"<tool_call>[{"name": "edit", "arguments": {}}]"#));
    assert!(!grammar.allows_tokens(&[stray]));
}

#[test]
fn text_around_calls_does_not_get_round_the_schema() {
    let [parameters, arguments] = example();
    let mut demands = demands(&parameters, true);
    demands.must_call = false;
    for family in FAMILIES.iter().filter(|family| family.name != "Harmony") {
        let style = style(&family.template());
        let (_, grammar) = compile(&style, &demands);
        let lead = if is_parallel(&style) { "Well. " } else { "" };
        let answer =
            |calls: &[Value]| lead.to_owned() + &rendered_calls(&style, &parameters, calls);
        assert!(
            grammar.allows(&answer(std::slice::from_ref(&arguments))),
            "{}",
            family.name
        );
        assert!(!grammar.allows(&answer(&[json!({})])), "{}", family.name);
        let second_is_wrong = answer(&[arguments.clone(), json!({})]);
        assert!(
            !is_parallel(&style) || !grammar.allows(&second_is_wrong),
            "{}",
            family.name
        );
    }
}

#[test]
fn a_schema_holds_after_the_reasoning_and_beside_tools() {
    let mut demands = demands(&example()[0], false);
    demands.must_call = false;
    demands.format = Some(schema(json!({"properties": {"name": {"const": 1}}}), true));
    for (family, before, after) in [
        ("Hermes", "<think>\n{}\n</think>\n\n", ""),
        ("Llama 3", "", ""),
        ("Granite 3", "<think>{}</think><response>", "</response>"),
        (
            "Harmony",
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
            "",
        ),
    ] {
        let (turn, grammar) = compile(&style(&Family::named(family).template()), &demands);
        let answer = |json: &str| format!("{before}{json}{after}");
        let right = r#"{"name": 1}"#;
        assert!(grammar.allows(&answer(right)), "{family}");
        assert!(!grammar.allows(&answer(r#"{"name": 2}"#)), "{family}");
        assert_eq!(
            read(&turn, [&*answer(right)]).last(),
            Some(&Event::Text(right.into()))
        );
    }
}

#[test]
fn tools_that_are_not_strict_are_never_refused() {
    let emitted = include_str!("../../../styles/tests/schemas.json");
    let schemas: Map<_, _> = serde_json::from_str(emitted).unwrap();
    let unmet = json!({"type": "string", "minLength": 2, "maxLength": 1});
    let unmet = json!({"type": "object", "properties": {"a": unmet}, "required": ["a"]});
    for family in ["Hermes", "Qwen3-Coder", "Gemma 4"] {
        let style = style(&Family::named(family).template());
        let turn = style.prepare(&mut question(&unmet)).unwrap();
        let grammars = Grammars::new(style.tokenizer.len(), &[STOP], &style).unwrap();
        for (name, parameters) in &schemas {
            let lark = answer::grammar(&demands(parameters, false), Some(&turn), Attempt::Full);
            let enforced = grammars.start(lark.unwrap());
            assert_eq!(enforced.err(), None, "{family}: {name}");
        }
        assert!(
            grammars
                .compile(&demands(&unmet, false), Some(&turn))
                .is_ok()
        );
        assert!(
            grammars
                .compile(&demands(&unmet, true), Some(&turn))
                .is_err()
        );
    }
}

#[test]
fn a_string_has_its_length_in_every_notation() {
    for family in ["Qwen3-Coder", "GLM", "Gemma 4"] {
        let style = style(&Family::named(family).template());
        for (most, too_long) in [(3, "<éé>"), (1 << 16, "")] {
            let text = json!({"type": "string", "minLength": 2, "maxLength": most});
            let parameters = json!({"type": "object", "properties": {"a": text}});
            let (turn, grammar) = compile(&style, &demands(&parameters, true));
            for (text, valid) in [("<é>", true), ("ab", true), ("a", false), (too_long, false)] {
                let calls = [json!({"a": text})];
                let rendered = rendered_calls(&style, &parameters, &calls);
                let read = arguments_in(&read(&turn, [grammar.longest_answer(&rendered)]));
                assert_eq!(read == calls, valid, "{family}: {text}");
            }
        }
    }
}
