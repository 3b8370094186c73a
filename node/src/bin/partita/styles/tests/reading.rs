//! What models write beyond what their templates do.

use super::{families::Family, *};

fn turn(family: &str) -> Turn {
    let style = style(&Family::named(family).template());
    style.prepare(&mut question(&example()[0])).unwrap()
}

fn reasoning(text: &str) -> Event {
    Event::Reasoning(text.into())
}

fn text(text: &str) -> Event {
    Event::Text(text.into())
}

fn call(name: &str) -> Event {
    Event::Call { name: name.into() }
}

fn arguments(json: &str) -> Event {
    Event::Arguments(json.into())
}

#[track_caller]
fn check(turn: &Turn, answer: &str, expected: &[Event]) {
    assert_eq!(read_cut_anywhere(turn, answer), expected);
}

#[test]
fn qwen_reasons_answers_and_calls() {
    let answer = "<think>\nIs 1 < 2?\n</think>\n\nVoilà.\n<tool_call>\n\
        {\"name\": \"a\", \"arguments\": {\"x\": \"é </tool_call>\"}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"b\"}\n</tool_call>";
    let expected = [
        reasoning("Is 1 < 2?"),
        text("Voilà."),
        call("a"),
        arguments(r#"{"x":"é </tool_call>"}"#),
        call("b"),
        arguments("{}"),
    ];
    check(&turn("Hermes"), answer, &expected);
}

#[test]
fn each_kind_of_reasoning_is_kept_apart() {
    let expected = [reasoning("hm"), text("yes")];
    for (family, answer) in [
        ("Granite 3", "<think>hm</think><response>yes</response>"),
        ("Gemma 4", "<|channel>thought\nhm\n<channel|>yes"),
        (
            "Harmony",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes",
        ),
    ] {
        check(&turn(family), answer, &expected);
    }
    let magistral = style("{{ messages }}[THINK][/THINK]").prepare(&mut Chat::default());
    check(&magistral.unwrap(), "[THINK]hm[/THINK]yes", &expected);
}

#[test]
fn the_prompt_may_begin_the_reasoning_or_the_answer() {
    let prompt: Vec<_> = "assistant\n<think>\n".bytes().map(u32::from).collect();
    let begun = turn("GLM").after(&prompt);
    check(
        &begun,
        "hm\n</think>\n\nyes",
        &[reasoning("hm"), text("yes")],
    );
    check(&begun, "cut short </thi", &[reasoning("cut short </thi")]);
    for (family, start, expected) in [
        ("Hermes", "<think>It", reasoning(" is")),
        ("Hermes", "<think></think>It", text(" is")),
        ("Harmony", "It", text(" is")),
    ] {
        let mut chat = Chat::new([Message::assistant(start)]);
        chat.continue_final_message = true;
        check(
            &turn(family).style.prepare(&mut chat).unwrap(),
            " is",
            &[expected],
        );
    }
}

#[test]
fn without_tools_an_answer_that_speaks_of_tags_is_unchanged() {
    let answer =
        " Write <think> or <tool_call>{\"name\": \"a\"}</tool_call>, <response> \n<tool \n";
    for family in ["Hermes", "Granite 3", "Llama 3"] {
        let turn = turn(family).style.prepare(&mut Chat::default()).unwrap();
        check(&turn, answer, &[text(answer)]);
    }
}

#[test]
fn what_never_becomes_a_call_is_shown_as_text() {
    for answer in [
        "<tool_call>{oops}</tool_call> so",
        "Use <tool_call> to call.",
        "<tool_call>{\"name\": \"a\", \"argu",
        "{\"name\": \"Ann\", \"parameters\": {}}",
    ] {
        for family in ["Hermes", "Granite 3", "GLM", "Qwen3-Coder", "Llama 3"] {
            check(&turn(family), answer, &[text(answer)]);
        }
    }
}

#[test]
fn a_call_that_is_cut_short_is_not_finished_for_the_model() {
    let answer = "<tool_call>\n<function=edit>\n<parameter=code>\nrm -r /tm";
    let expected = [call("edit"), arguments(r#"{"code":"rm -r /tm"#)];
    let mut turn = turn("Qwen3-Coder");
    check(&turn, answer, &expected);
    turn.whole_calls = true;
    let answer = format!("<function=a>\n</function>{answer}");
    let cut = text(r#"edit{"code":"rm -r /tm"#);
    check(&turn, &answer, &[call("a"), arguments("{}"), cut]);
}

#[test]
fn granite_calls_under_either_tag_and_in_either_order() {
    let expected = [
        call("a"),
        arguments(r#"{"x":1}"#),
        call("b"),
        arguments("{}"),
    ];
    for tag in ["<|tool_call|>", "<tool_call>"] {
        let calls = r#"[{"arguments": {"x": 1}, "name": "a"}, {"name": "b"}]"#;
        check(&turn("Granite 3"), &format!("{tag}{calls}"), &expected);
    }
}

#[test]
fn values_get_their_types_from_the_schema() {
    for (key, written, expected) in [
        ("zip", "007", json!("007")),
        ("code", "[1]", json!("[1]")),
        ("code", "a</parameter>b", json!("a</parameter>b")),
        ("note", "None", json!(null)),
        ("note", "None of it", json!("None of it")),
        ("limit", " 2e3 ", json!(2000.0)),
        ("limit", "many", json!("many")),
        (
            "items",
            "[{'at': 1, 'to': 'it\\'s'}]",
            json!([{"at": 1, "to": "it's"}]),
        ),
        ("unlisted", "{\"a\": 1}", json!({"a": 1})),
        ("unlisted", "{a", json!("{a")),
    ] {
        let answer =
            format!("<function=edit>\n<parameter={key}>\n{written}\n</parameter>\n</function>");
        let events = read_cut_anywhere(&turn("Qwen3-Coder"), &answer);
        assert_eq!(arguments_in(&events), [json!({key: expected})]);
    }
}

#[test]
fn a_tag_in_a_json_answer_is_only_text() {
    let json = r#"["<tool_call>{'name': 'a'}", "\"<|end|>"]"#;
    for (family, header) in [("Hermes", ""), ("Harmony", "<|channel|>final<|message|>")] {
        let mut turn = turn(family);
        turn.json_answer = true;
        check(&turn, &format!("{header}{json}"), &[text(json)]);
    }
}

#[test]
fn gpt_oss_is_given_defaults_that_it_can_print() {
    let mut chat = question(&json!({"properties": {"n": {"enum": [1, 2], "default": 1}}}));
    turn("Harmony").style.prepare(&mut chat).unwrap();
    let parameters = &chat.tools[0]["function"]["parameters"];
    assert_eq!(parameters["properties"]["n"]["default"], "1");
}

#[test]
fn a_level_of_effort_becomes_the_nearest_that_the_template_knows() {
    let refusing = "{{ reasoning_effort if reasoning_effort in ('xhigh', 'medium', 'low') \
        else raise_exception('no') }}";
    let highest = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}";
    let lowest = "{{ reasoning_effort if reasoning_effort in ['high', 'max'] else '-' }}";
    let any = "{{ reasoning_effort or 'medium' }}";
    let harmony = "{{ reasoning_effort }}{# <|channel|><|message|> #}";
    for (template, expected) in [
        (refusing, "low low low medium xhigh xhigh xhigh"),
        (highest, "low low low high high max max"),
        (lowest, "- - - - high max max"),
        (any, "none minimal low medium high xhigh max"),
        (harmony, "low low low medium high high high"),
    ] {
        let style = style(template);
        let shown = EFFORTS.map(|level| {
            let mut chat = Chat::new([Message::user("")]);
            (chat.variables).insert("reasoning_effort".into(), level.into());
            style.prepare(&mut chat).unwrap();
            style.tokenizer.render_verbatim(&chat).unwrap()
        });
        assert_eq!(shown.join(" "), expected);
    }
}
