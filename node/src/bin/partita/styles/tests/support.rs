//! What the tests of styles and grammars share with the fuzz targets.

use partita::{Chat, Message, Tokenizer};
use serde_json::{Map, Value, json};

use crate::styles::{Calls, Event, Style, Turn};

pub(crate) const STOP: u32 = 256;

/// A token for each byte, one that stops, and these control tokens.
pub(crate) fn tokenizer(control: &[&str], template: &str) -> Tokenizer {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let vocabulary: Map<_, _> = bytes.zip((0..).map(Value::from)).collect();
    let added = (STOP..).zip(["<|stop|>"].iter().chain(control));
    let added = added.map(|(id, content)| {
        json!({"id": id, "content": content, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let json = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": vocabulary},
    });
    Tokenizer::from_json(&json.to_string(), Some(template)).unwrap()
}

pub(crate) fn style(template: &str) -> Style {
    Style::of(&tokenizer(&[], template))
}

/// A question for one tool, which is called `edit`.
pub(crate) fn question(parameters: &Value) -> Chat {
    let mut chat = Chat::new([Message::user("Ready?")]);
    let function = json!({"name": "edit", "parameters": parameters});
    chat.tools = vec![json!({"type": "function", "function": function})];
    chat.variables = Map::from_iter(["bos_token", "eos_token"].map(|it| (it.into(), "".into())));
    chat
}

/// A parameter of every type, and arguments that are easy to misread.
pub(crate) fn example() -> [Value; 2] {
    let item = json!({"type": "object", "required": ["at"], "additionalProperties": false,
                      "properties": {"at": {"type": "integer"}, "to": {"type": ["string", "null"]}}});
    let parameters = json!({
        "type": "object", "$defs": {"Item": item}, "required": ["code", "zip"],
        "additionalProperties": false,
        "properties": {
            "code": {"type": "string"},
            "dry": {"type": "boolean"},
            "empty": {"type": "string"},
            "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
            "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "mode": {"type": "string", "enum": ["true", "fast"]},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "zip": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 5},
        },
    });
    let arguments = json!({
        "code": "\n  if a < b { \"é\\n\" } // it's 😀 </p>\n", "dry": true, "empty": "",
        "items": [{"at": 1, "to": "x}, 'y'"}, {"at": -2, "to": null}], "limit": 1.5,
        "mode": "true", "note": null, "zip": "12345",
    });
    [parameters, arguments]
}

pub(crate) fn read<'a>(turn: &Turn, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Event> {
    let (mut parser, mut joined) = (turn.parser(), Vec::new());
    for (piece, last) in pieces.into_iter().map(|it| (it, false)).chain([("", true)]) {
        let events = parser.push_text(piece, last);
        events.into_iter().for_each(|event| event.join(&mut joined));
    }
    joined
}

/// Each call's arguments, or its text if that is no JSON.
pub(crate) fn arguments_in(events: &[Event]) -> Vec<Value> {
    let arguments = events.windows(2).filter_map(|pair| match pair {
        [Event::Call { name }, Event::Arguments(json)] if name == "edit" => Some(json.as_str()),
        _ => None,
    });
    let parsed = arguments.map(|json| serde_json::from_str(json).unwrap_or(json.into()));
    parsed.collect()
}

/// A chat in which `edit` is called once with each of these arguments, and answers.
pub(crate) fn with_calls(parameters: &Value, arguments: &[Value]) -> Chat {
    let mut chat = question(parameters);
    let call = |(at, arguments): (usize, &Value)| {
        let function = json!({"name": "edit", "arguments": arguments.to_string()});
        json!({"id": format!("toolu_{at}"), "type": "function", "function": function})
    };
    let mut message = Message::assistant("");
    let calls = arguments.iter().enumerate().map(call).collect();
    message.extra.insert("tool_calls".into(), calls);
    chat.messages.push(message);
    for at in 0..arguments.len() {
        let mut result = Message::new("tool", "Edited");
        (result.extra).insert("tool_call_id".into(), format!("toolu_{at}").into());
        chat.messages.push(result);
    }
    chat
}

/// What the template writes for these calls, from the first one's opening marker on.
pub(crate) fn rendered_calls(style: &Style, parameters: &Value, arguments: &[Value]) -> String {
    let mut chat = with_calls(parameters, arguments);
    style.prepare(&mut chat).unwrap();
    let text = style.tokenizer.render_chat(&chat).unwrap();
    let open = match style.calls {
        Calls::Inline(format) if format.bare => "{",
        Calls::Inline(format) => format.open[0].trim(),
        _ => " to=",
    };
    let answer = text.rsplit("Ready?").next().unwrap();
    answer[answer.find(open).expect(answer)..].into()
}

/// Whether a turn can have two calls.
pub(crate) fn is_parallel(style: &Style) -> bool {
    matches!(style.calls, Calls::Inline(format) if !format.bare)
}
