//! In every style, any answer is read alike however it is cut, and no whole call is broken.

#![no_main]
#![allow(dead_code, unused_imports, reason = "only the parser is used")]

#[path = "../../node/src/bin/partita/styles/tests/families.rs"]
mod families;
#[path = "../../node/src/bin/partita/styles/mod.rs"]
mod styles;
#[path = "../../node/src/bin/partita/styles/tests/support.rs"]
mod support;

use std::sync::LazyLock;

use serde::de::IgnoredAny;

use self::{
    families::FAMILIES,
    styles::{Event, Turn},
    support::{example, question, read, rendered_calls, style},
};

/// Each style, and the words of a call in it.
static STYLES: LazyLock<Vec<(Turn, Vec<String>)>> = LazyLock::new(|| {
    let [parameters, arguments] = example();
    let each = FAMILIES.iter().map(|family| {
        let style = style(&family.template());
        let call = rendered_calls(&style, &parameters, std::slice::from_ref(&arguments));
        let text = format!("{}>{}>{call}", style.reasoning.open, style.reasoning.close);
        let words = text.split_inclusive(['>', ']', ',']).map(String::from);
        let turn = style.prepare(&mut question(&parameters)).unwrap();
        (turn, words.collect())
    });
    each.collect()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [style, settings, bytes @ ..] = bytes else {
        return;
    };
    let (turn, words) = &STYLES[usize::from(*style) % STYLES.len()];
    let mut turn = turn.clone();
    (turn.json_answer, turn.whole_calls) = (settings & 1 == 1, settings & 2 == 2);
    // A byte that is not ASCII stands for a whole word, so that mutations get past the markers.
    let piece = |&byte: &u8| match byte.checked_sub(0x80) {
        Some(word) => words[usize::from(word) % words.len()].clone(),
        None => char::from(byte).into(),
    };
    let text: String = bytes.iter().map(piece).collect();
    let events = read(&turn, [&*text]);
    assert_eq!(read(&turn, text.split("")), events, "{text:?}");
    for (at, event) in events.iter().enumerate() {
        if let Event::Arguments(json) = event {
            assert!(matches!(events[at - 1], Event::Call { .. }), "{text:?}");
            assert!(!turn.whole_calls || serde_json::from_str::<IgnoredAny>(json).is_ok());
        }
    }
});
