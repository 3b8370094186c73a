//! A model that must call may talk, and then calls all the same.

use super::{
    calls::{compile, demands},
    *,
};
use crate::styles::{
    Calls, Event,
    tests::{
        families::FAMILIES,
        support::{arguments_in, read, rendered_calls},
    },
};

/// A model that writes each script in turn, and goes to the next when it is not let go on. At a
/// script's end it wants to stop.
fn answer(grammar: &Grammar, scripts: &[&str]) -> String {
    let (mut constraint, mut text) = (grammar.for_one_answer(), Vec::new());
    let mut scripts = scripts.iter().map(|script| script.as_bytes());
    let mut script = scripts.next().unwrap();
    loop {
        let wanted = script.first().map_or(STOP, |&byte| byte.into());
        let mut logits = [0.0; STOP as usize + 1];
        logits[wanted as usize] = 1.0;
        constraint.mask(&mut logits).unwrap();
        let token = (0..=STOP).max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize]));
        let Ok(byte) = u8::try_from(token.unwrap()) else {
            return String::from_utf8(text).unwrap();
        };
        if u32::from(byte) != wanted {
            script = scripts.next().expect("a script for what is forced");
        }
        assert_eq!(script.split_off_first(), Some(&byte));
        constraint.accept(byte.into()).unwrap();
        text.push(byte);
    }
}

#[test]
fn text_is_allowed_until_it_would_end_or_has_gone_on_too_long() {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let calls = [json!({"a": 1})];
    let mut demands = demands(&parameters, true);
    demands.preamble = true;
    for family in &FAMILIES {
        let style = style(&family.template());
        let (turn, grammar) = compile(&style, &demands);
        let rendered = rendered_calls(&style, &parameters, &calls);
        let call = grammar.longest_answer(rendered.split('§').next().unwrap());
        let (thought, call) = match style.calls {
            Calls::Inline(format) => {
                let (open, close) = (style.reasoning.open, style.reasoning.close);
                let marker = if format.bare { format.open[0] } else { "" };
                let thought = format!("{open}{}{close}", "Hm. ".repeat(100));
                (thought, format!("{marker}{call}"))
            }
            _ => (
                "<|channel|>commentary<|message|>".into(),
                format!("<|end|><|start|>assistant{call}"),
            ),
        };
        let (short, endless) = (format!("{thought}Well."), thought + &"é".repeat(999));
        let unforced = format!("{short}{call}");
        for (scripts, length) in [
            ([&*unforced, ""], "Well.".len()),
            ([&*short, &call], "Well.".len()),
            ([&*endless, &call], preamble::MAX_TEXT_TOKENS),
        ] {
            let events = read(&turn, [&*answer(&grammar, &scripts)]);
            assert_eq!(arguments_in(&events), calls, "{}", family.name);
            let is_text = |event: &Event| matches!(event, Event::Text(it) if it.len() == length);
            assert!(events.iter().any(is_text), "{}: {events:?}", family.name);
        }
    }
}
