//! What a template renders for a call is read back as that call.

use std::{env, fs};

use super::{families::FAMILIES, *};

fn round_trip(style: &Style) {
    let [parameters, arguments] = example();
    let turn = style.prepare(&mut question(&parameters)).unwrap();
    let calls = &[arguments, json!({})][..1 + usize::from(is_parallel(style))];
    let text = rendered_calls(style, &parameters, calls);
    let events = read_cut_anywhere(&turn, &text);
    assert_eq!(arguments_in(&events), calls, "{text}");

    let (begun, _) = text.split_once(" </p>").unwrap();
    let streamed = turn.parser().push_text(begun, false);
    let is_streamed =
        matches!(streamed.last(), Some(Event::Arguments(json)) if json.contains("it's"));
    assert!(is_streamed, "{streamed:?}");
}

#[test]
fn every_format_is_told_and_read_back() {
    for family in &FAMILIES {
        let style = style(&family.template());
        assert_eq!(style.calls.name(), family.name);
        round_trip(&style);
    }
}

#[test]
fn an_unknown_format_is_refused() {
    let call = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}(\
        {{ c.function.arguments.text }})</tool_call>{% endfor %}";
    for body in [call, ""] {
        let style = style(&format!(
            "{{% for m in messages %}}{{{{ m.content }}}}{body}{{% endfor %}}"
        ));
        assert!(style.prepare(&mut question(&json!({}))).is_err());
        assert!(style.prepare(&mut Chat::new([Message::user("Hi")])).is_ok());
    }
}

#[test]
fn tools_that_a_template_does_not_show_are_in_the_system_message() {
    let template = families::Family::named("DeepSeek-V3.1").template();
    let style = style(&template.replace("{{ tools | tojson }}", ""));
    let mut chat = question(&example()[0]);
    style.prepare(&mut chat).unwrap();
    assert!(
        style
            .tokenizer
            .render_chat(&chat)
            .unwrap()
            .contains("### edit")
    );
}

#[test]
fn a_template_that_fails_on_the_type_null_is_shown_the_same_schema_in_other_words() {
    let picky = "{% for p in tools[0].function.parameters.properties.values() %}\
        {{ raise_exception('null') if 'null' in (p.type or '') }}{% endfor %}";
    let template = families::Family::named("Hermes").template();
    let parameters = json!({"properties": {"a": {"type": ["string", "null"]}}});
    for (before, shown) in [
        ("", r#"{"type": ["string", "null"]}"#),
        (
            picky,
            r#"{"anyOf": [{"type": "string"}, {"type": "null"}]}"#,
        ),
    ] {
        let (style, mut chat) = (style(&format!("{before}{template}")), question(&parameters));
        style.prepare(&mut chat).unwrap();
        assert!(style.tokenizer.render_chat(&chat).unwrap().contains(shown));
    }
}

/// Each published template's file name and text.
pub(crate) fn published() -> Vec<[String; 2]> {
    let folder = env::var("PARTITA_TEMPLATES").expect("PARTITA_TEMPLATES");
    let mut paths: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    paths.retain(|path| path.extension().is_some_and(|it| it == "jinja"));
    paths.sort();
    let named = paths.iter().map(|path| {
        let name = path.file_stem().unwrap().display().to_string();
        [name, fs::read_to_string(path).unwrap()]
    });
    named.collect()
}

/// All that an agent's chat has which templates drop or refuse. Each text ends in `~`.
fn awkward_chat() -> Chat {
    let schemas: Map<_, _> = serde_json::from_str(include_str!("schemas.json")).unwrap();
    let mut chat = with_calls(
        &example()[0],
        &[json!({"code": "1~"}), json!({"code": "2~"})],
    );
    chat.messages[1].content = "3~".into();
    chat.messages[1]
        .extra
        .insert("reasoning_content".into(), "Hm".into());
    (chat.messages[2].content, chat.messages[3].content) = ("4~".into(), "5~".into());
    chat.messages
        .splice(0..0, ["6~", "7~"].map(Message::system));
    let (user, assistant) = (Message::user, Message::assistant);
    chat.messages.extend([
        user("8~"),
        assistant("9~"),
        Message::system("10~"),
        user("11~"),
    ]);
    let tool = |(name, parameters)| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    chat.tools.extend(schemas.into_iter().map(tool));
    chat
}

fn shows_all_of_a_chat(style: &Style) {
    let mut chat = awkward_chat();
    style.prepare(&mut chat).unwrap();
    let text = style.tokenizer.render_chat(&chat).unwrap();
    for number in 1..=11 {
        assert!(text.contains(&format!("{number}~")), "{number}: {text}");
    }
    assert!(
        !text.contains("Tool call:") && !text.contains("Tool result:"),
        "{text}"
    );
}

#[test]
fn an_agents_chat_is_shown_whole() {
    FAMILIES
        .iter()
        .for_each(|family| shows_all_of_a_chat(&style(&family.template())));
}

#[test]
#[ignore = "needs PARTITA_TEMPLATES, a folder of published templates"]
fn published_templates_are_read_back() {
    let mut failed = Vec::new();
    for [name, template] in published() {
        let style = style(&template);
        println!("{name}: {}", style.calls.name());
        let known = !matches!(style.calls, Calls::Unknown);
        for check in [round_trip, shows_all_of_a_chat]
            .into_iter()
            .filter(|_| known)
        {
            let passed = std::thread::scope(|scope| scope.spawn(|| check(&style)).join().is_ok());
            failed.extend((!passed).then(|| name.clone()));
        }
    }
    assert_eq!(failed, [""; 0]);
}
