//! Putting tools, earlier calls and reasoning where a family's template looks for them.

use std::collections::{HashMap, VecDeque};

use partita::{Chat, Message};
use serde_json::{Value, json};

use super::{
    Calls, Style,
    calls::arguments_of,
    formats::{Call, CallFormat, Ids},
};

pub(super) fn prepare(style: &Style, chat: &mut Chat) {
    for function in chat
        .tools
        .iter_mut()
        .filter_map(|tool| tool.get_mut("function"))
    {
        complete_tool(function, style);
    }
    // DeepSeek and Granite call it so.
    if let Some(wanted) = chat.variables.get("enable_thinking").cloned() {
        chat.variables.entry("thinking").or_insert(wanted);
    }
    prepare_messages(style, chat);
    if let Calls::Inline(format) = style.calls
        && matches!(format.call, Call::Named { .. })
        && !format.signs.is_empty()
        && !chat.tools.is_empty()
        && !style.shows_tools()
    {
        describe_tools(format, chat);
    }
}

pub(super) fn prepare_messages(style: &Style, chat: &mut Chat) {
    match style.calls {
        Calls::Unknown => {}
        Calls::Harmony => for_harmony(chat),
        Calls::Inline(format) => {
            rename_calls(format.ids, &mut chat.messages);
            if !style.shows_calls {
                (chat.messages.iter_mut()).for_each(|message| write_calls(format, message));
            }
        }
    }
}

/// Templates fail without some fields that are optional.
fn complete_tool(function: &mut Value, style: &Style) {
    let Some(fields) = function.as_object_mut() else {
        return;
    };
    let no_parameters = json!({"type": "object"});
    for (name, default) in [("description", "".into()), ("parameters", no_parameters)] {
        if fields.get(name).is_none_or(Value::is_null) {
            fields.insert(name.into(), default);
        }
    }
    if let Some(Value::Object(parameters)) = fields.get_mut("parameters") {
        parameters.entry("properties").or_insert(json!({}));
    }
    let properties = function.pointer_mut("/parameters/properties");
    let properties = properties
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten();
    for (_, schema) in properties {
        if matches!(style.calls, Calls::Harmony) {
            quote_default(schema);
        }
        if !style.shows_null {
            hide_null(schema);
        }
    }
}

/// gpt-oss's template joins the default of a choice to a string.
fn quote_default(schema: &mut Value) {
    let is_choice = schema.get("enum").or(schema.get("oneOf")).is_some();
    if let Some(default) = schema.get_mut("default")
        && is_choice
        && !default.is_string()
    {
        *default = default.to_string().into();
    }
}

/// Moves a type that allows null, or that is no JSON type, into `anyOf` or `allOf`. That means the
/// same, and a template does not look there.
fn hide_null(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else {
        return;
    };
    if let Some(values) = fields.get_mut("additionalProperties") {
        hide_null(values);
    }
    let known = ["string", "number", "integer", "boolean", "array", "object"];
    let types = match fields.get("type") {
        Some(Value::Array(types)) => types.clone(),
        one => one.into_iter().cloned().collect(),
    };
    if types.iter().all(|one| known.iter().any(|name| one == name)) {
        return;
    }
    fields.shift_remove("type");
    let union: Value = types.iter().map(|one| json!({"type": one})).collect();
    if !fields.contains_key("anyOf") {
        fields.insert("anyOf".into(), union);
    } else if let Value::Array(all) = fields.entry("allOf").or_insert(json!([])) {
        all.push(json!({"anyOf": union}));
    }
}

fn for_harmony(chat: &mut Chat) {
    for message in &mut chat.messages {
        if let Some(reasoning) = message.extra.remove("reasoning_content") {
            message.extra.insert("thinking".into(), reasoning);
        }
    }
}

/// Numbers the calls in order, so that a turn's ids are the same in every later prompt.
fn rename_calls(ids: Ids, messages: &mut [Message]) {
    let mut unanswered: HashMap<String, VecDeque<String>> = HashMap::new();
    let mut numbers = 0..;
    for message in messages {
        let calls = message
            .extra
            .get_mut("tool_calls")
            .and_then(Value::as_array_mut);
        let calls = calls.into_iter().flatten().filter(|call| call.is_object());
        for (call, number) in calls.zip(&mut numbers) {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            let new = match ids {
                Ids::Any => return,
                Ids::NineCharacters => format!("call{number:05}"),
                Ids::Kimi => format!("functions.{name}:{number}"),
            };
            let old = std::mem::replace(&mut call["id"], new.as_str().into());
            unanswered
                .entry(old.to_string())
                .or_default()
                .push_back(new);
        }
        let old = message.extra.get("tool_call_id").unwrap_or(&Value::Null);
        if message.role == "tool"
            && let Some(new) = unanswered
                .get_mut(&old.to_string())
                .and_then(VecDeque::pop_front)
        {
            message.extra.insert("tool_call_id".into(), new.into());
        }
    }
}

/// For a template that shows only a message's content.
fn write_calls(format: &CallFormat, message: &mut Message) {
    if let Some(Value::Array(calls)) = message.extra.remove("tool_calls") {
        message.content += &written(format, &calls);
    }
}

/// Only formats with arguments in JSON have templates that need this.
fn written(format: &CallFormat, calls: &[Value]) -> String {
    let each = calls.iter().map(|call| {
        let (name, arguments) = (&call["function"]["name"], arguments_of(&call["function"]));
        let Call::Named {
            after_name, end, ..
        } = format.call
        else {
            return format!(r#"{{"name": {name}, "arguments": {arguments}}}"#);
        };
        let number = call["id"].as_str().and_then(|id| id.rsplit(':').next());
        let after_name = after_name[0].replace('*', number.unwrap_or("0"));
        format!(
            "{}{after_name}{arguments}{end}",
            name.as_str().unwrap_or_default()
        )
    });
    let (open, close) = ([format.open[0], format.first[0]].concat(), format.close[0]);
    let another_run = format!("{close}\n{open}");
    let between = format.next.first().copied().unwrap_or(&another_run);
    format!("{open}{}{close}", each.collect::<Vec<_>>().join(between))
}

/// DeepSeek's templates leave it to the system message to list the tools.
fn describe_tools(format: &CallFormat, chat: &mut Chat) {
    let mut text = String::from("## Tools\nYou have access to the following tools:\n");
    for function in chat.tools.iter().map(|tool| &tool["function"]) {
        let [name, description] =
            ["name", "description"].map(|key| function[key].as_str().unwrap_or_default());
        let parameters = &function["parameters"];
        text += &format!("\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n");
    }
    let example = json!({"function": {"name": "TOOL_NAME", "arguments": "JSON_ARGUMENTS"}});
    text += &format!(
        "\nCall a tool exactly like this:\n{}",
        written(format, &[example])
    );
    match chat.messages.first_mut() {
        Some(first) if first.role == "system" => first.content += &format!("\n\n{text}"),
        _ => chat.messages.insert(0, Message::system(text)),
    }
}
