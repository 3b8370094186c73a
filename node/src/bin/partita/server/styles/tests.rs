use serde_json::json;

use super::{parser::joined, *};

const QWEN: &str = "<tool_call>";
const GRANITE: &str = "<|tool_call|>";
const HARMONY: &str = "<|channel|>";
const WITH_TOOLS: Turn = Turn {
    tools: true,
    thinking: Thinking::Possible,
};

fn reasoning(text: &str) -> Part {
    Part::Reasoning(text.into())
}

fn content(text: &str) -> Part {
    Part::Content(text.into())
}

fn call(name: &str, arguments: &str) -> Part {
    Part::Call(Call {
        name: name.into(),
        arguments: arguments.into(),
    })
}

/// Reads `text` cut in two at every point, and cut at all of them at once.
#[track_caller]
fn check(template: &str, turn: Turn, text: &str, expected: &[Part]) {
    let read = |pieces: &[&str]| {
        let mut parser = of(template).parser(turn);
        let mut parts: Vec<_> = pieces
            .iter()
            .flat_map(|piece| parser.push(piece, false))
            .collect();
        parts.extend(parser.push("", true));
        joined(parts)
    };
    for (at, _) in text.char_indices() {
        assert_eq!(read(&[&text[..at], &text[at..]]), expected, "cut at {at}");
    }
    assert_eq!(read(&text.split("").collect::<Vec<_>>()), expected);
}

#[test]
fn qwen_reasons_answers_and_calls() {
    let text = "<think>\nIs 1 < 2?\n</think>\n\nVoilà.\n<tool_call>\n\
        {\"name\": \"a\", \"arguments\": {\"x\": \"é </tool_call>\"}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"b\"}\n</tool_call>";
    let first = call("a", r#"{"x":"é </tool_call>"}"#);
    let expected = [
        reasoning("Is 1 < 2?"),
        content("Voilà."),
        first,
        call("b", "{}"),
    ];
    check(QWEN, WITH_TOOLS, text, &expected);
}

#[test]
fn reasoning_that_the_prompt_began_is_kept_apart() {
    let turn = Turn {
        tools: false,
        thinking: Thinking::after("assistant\n<think>\n"),
    };
    check(
        QWEN,
        turn,
        "hm\n</think>\n\nyes",
        &[reasoning("hm"), content("yes")],
    );
    check(
        QWEN,
        turn,
        "cut short </thi",
        &[reasoning("cut short </thi")],
    );
}

#[test]
fn an_answer_that_only_speaks_of_tags_is_unchanged() {
    let text = " Write <think> or <tool_call>{\"name\": \"a\"}</tool_call>, \n<tool \n";
    for template in [QWEN, GRANITE, ""] {
        check(
            template,
            Turn {
                tools: false,
                ..WITH_TOOLS
            },
            text,
            &[content(text)],
        );
    }
}

#[test]
fn a_broken_call_is_shown_as_text() {
    for text in [
        "<tool_call>{oops}</tool_call> so",
        "<tool_call>{\"name\": \"a\", \"argu",
    ] {
        check(QWEN, WITH_TOOLS, text, &[content(text)]);
        check(GRANITE, WITH_TOOLS, text, &[content(text)]);
    }
    let cut = "<|channel|>commentary to=functions.a<|message|>{\"x";
    check(HARMONY, WITH_TOOLS, cut, &[content("{\"x")]);
}

#[test]
fn granite_calls_under_either_tag() {
    for tag in ["<|tool_call|>", "<tool_call>"] {
        let text = format!(r#"{tag}[{{"arguments": {{"x": 1}}, "name": "a"}}, {{"name": "b"}}]"#);
        check(
            GRANITE,
            WITH_TOOLS,
            &text,
            &[call("a", r#"{"x":1}"#), call("b", "{}")],
        );
    }
}

#[test]
fn granite_reasons() {
    let text = "<think>hm</think><response>yes</response>";
    check(
        GRANITE,
        WITH_TOOLS,
        text,
        &[reasoning("hm"), content("yes")],
    );
}

#[test]
fn granite_is_shown_its_earlier_calls() {
    let mut chat = Chat::new([partita::Message::assistant("")]);
    let calls = json!([{"function": {"name": "a", "arguments": "{\"x\":1}"}}]);
    chat.messages[0].extra.insert("tool_calls".into(), calls);
    of(GRANITE).prepare(&mut chat);
    check(
        GRANITE,
        WITH_TOOLS,
        &chat.messages[0].content,
        &[call("a", r#"{"x":1}"#)],
    );
}

#[test]
fn harmony_keeps_its_channels_apart() {
    let thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant";
    let answer = format!("{thought}<|channel|>final<|message|>a <|b|> \n");
    check(
        HARMONY,
        WITH_TOOLS,
        &answer,
        &[reasoning("hm"), content("a <|b|> \n")],
    );
    for header in [
        "<|channel|>commentary to=functions.a <|constrain|>json",
        " to=functions.a<|channel|>commentary json",
    ] {
        let text = format!("{thought}{header}<|message|>{{\"x\": 1}}");
        check(
            HARMONY,
            WITH_TOOLS,
            &text,
            &[reasoning("hm"), call("a", r#"{"x": 1}"#)],
        );
    }
}
