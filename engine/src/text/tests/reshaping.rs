//! No part of a chat vanishes, whatever its template can show.

use super::*;

/// As Mixtral's: no system message, and strict turns.
const STRICT: &str = "{% for m in messages %}\
    {% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role not in ['user', 'assistant'] %}\
    {{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}";

/// As gpt-oss's: one system message, and one call in a turn with no text beside it.
const FORGETFUL: &str = "{% for m in messages %}\
    {% if m.tool_calls %}[{{ m.tool_calls[0].function.arguments.text }}]\
    {% elif m.role != 'system' or loop.first %}[{{ m.role }} {{ m.content }}]{% endif %}{% endfor %}";

fn render(template: &str, messages: impl IntoIterator<Item = Message>) -> String {
    let chat = Chat::new(messages);
    byte_level(template).render_chat(&chat).unwrap()
}

fn two_calls() -> [Message; 4] {
    let call = |id: &str| json!({"id": id, "function": {"name": "f", "arguments": {"text": id}}});
    let mut calls = Message::assistant("Wait");
    calls.extra = object(json!({"tool_calls": [call("a"), call("b")]}));
    let result = |id: &str| Message {
        extra: object(json!({"tool_call_id": id})),
        ..Message::new("tool", id.to_uppercase())
    };
    [Message::user("Q"), calls, result("b"), result("a")]
}

#[test]
fn system_messages_go_where_the_template_shows_them() {
    let (system, user) = (Message::system, Message::user);
    let answer = Message::assistant("A");
    let chat = [
        system("1"),
        system("2"),
        user("Q"),
        answer,
        system("3"),
        user("R"),
    ];
    assert_eq!(
        render(FORGETFUL, chat.clone()),
        "[system 1\n\n2][user Q][assistant A][user 3][user R]"
    );
    assert_eq!(render(STRICT, chat.clone()), "[1\n\n2\n\nQ][A][3\n\nR]");
    assert_eq!(render(CHATML, chat).matches("system").count(), 3);
}

#[test]
fn calls_keep_their_text_and_their_results() {
    assert_eq!(
        render(FORGETFUL, two_calls()),
        "[user Q][assistant Wait][a][tool A][b][tool B]"
    );
    assert_eq!(
        render(STRICT, two_calls()),
        "[Q][Wait\n\nTool call: f({\"text\":\"a\"})\n\nTool call: f({\"text\":\"b\"})]\
         [Tool result: B\n\nTool result: A]"
    );
}

#[test]
fn turns_are_made_to_alternate() {
    let chat = [
        Message::assistant("A"),
        Message::user("Q"),
        Message::user("R"),
    ];
    assert_eq!(render(STRICT, chat), "[ ][A][Q\n\nR]");
}

#[test]
fn a_chat_that_cannot_be_shown_is_refused() {
    let chat = Chat::new([Message::user("Q"), Message::assistant("A")]);
    let problem = byte_level("{{ messages[0].content }}").render_chat(&chat);
    assert!(problem.unwrap_err().to_string().contains("messages[1]"));
}

#[test]
fn the_final_message_can_be_continued() {
    let mut chat = Chat::new([Message::user("Q"), Message::assistant("It is ")]);
    chat.continue_final_message = true;
    let keeping = byte_level(CHATML);
    let start = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nIt is";
    assert_eq!(keeping.render_chat(&chat).unwrap(), format!("{start} "));
    let trimming = CHATML.replace("m.content", "m.content | trim");
    let trimming = keeping.with_template(&trimming).unwrap();
    assert_eq!(trimming.render_chat(&chat).unwrap(), start);
    assert_eq!(keeping.template_source(), Some(CHATML));
    assert!(keeping.with_template("{% if %}").is_err());
}
