use super::*;

fn render(template: &str) -> crate::Result<String> {
    let mut chat = asking("");
    chat.variables = object(json!({"x": {"b": [1, 2.0, 1e-7, null, true], "a": "é<'\n", "c": {}}}));
    byte_level(template).render_chat(&chat)
}

#[test]
fn templates_behave_as_in_python() {
    for (template, expected) in [
        (
            "{{ x | tojson }}",
            r#"{"b": [1, 2.0, 1e-07, null, true], "a": "é<'\n", "c": {}}"#,
        ),
        (
            "{{ x }}",
            r#"{'b': [1, 2.0, 1e-07, None, True], 'a': "é<'\n", 'c': {}}"#,
        ),
        ("{{ x.a | tojson(ensure_ascii=true) }}", r#""\u00e9<'\n""#),
        (
            "{{ {'a': [1], 'b': []} | tojson(indent=1) }}",
            "{\n \"a\": [\n  1\n ],\n \"b\": []\n}",
        ),
        (
            "{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}",
            r#"{"a":2,"b":1}"#,
        ),
        ("  {% if true %}\r\na\r\n  {% endif %}\r\nb\r\n", "a\nb"),
        (
            "a {%- generation -%} generation {% endgeneration %}b",
            "ageneration b",
        ),
        (
            "{{ ' a '.strip().upper() }}{{ nothing | length }}{{ tools is iterable }}",
            "A0False",
        ),
        ("{{ [x].0.b.0 }}{{ x.a.0.output is defined }}", "1False"),
        ("{{ strftime_now('%Y-%m-%d') | length }}", "10"),
    ] {
        assert_eq!(render(template).unwrap(), expected, "{template}");
    }
}

#[test]
fn faults_are_named() {
    for (template, expected) in [
        (
            "{{ raise_exception('roles must alternate') }}",
            "refuses this chat: roles must alternate",
        ),
        ("{% if %}", "cannot be read"),
        ("{{ nothing.at.all }}", "fails on this chat"),
        ("{{ strftime_now('%Q') }}", "not a date format"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "steps",
        ),
    ] {
        let problem = render(template).unwrap_err().to_string();
        assert!(problem.contains(expected), "{template}: {problem}");
    }
}

#[test]
fn a_deep_or_wide_tool_cannot_exhaust_the_stack_or_the_memory() {
    let nested = |depth, core| (0..depth).fold(core, |inner, _| Value::Array(vec![inner]));
    let problem = |template: &str, tool: Value| {
        let mut chat = asking("hi");
        chat.tools = vec![tool];
        let rendered = byte_level(template).render_chat(&chat);
        rendered.map(|text| text.len()).unwrap_err().to_string()
    };
    let endless = "{% macro show(x) %}{% for y in [x] %}{{ show(y) }}{% endfor %}{% endmacro %}\
        {{ show(tools) }}";
    assert!(problem(endless, json!(1)).contains("recursion limit"));
    let wide = nested(120, json!(vec![0; 100_000]));
    assert!(problem("{{ tools | tojson(indent=4) }}", wide).contains("bytes"));
    let repeating = "{% for _ in range(1000) %}{{ tools[0] }}{% endfor %}";
    assert!(problem(repeating, "a".repeat(100_000).into()).contains("bytes"));
    assert!(problem("", json!(vec![0; 600_000])).contains("JSON values"));
    let call = json!({"arguments": "[0],".repeat(300_000)});
    assert!(problem("", call).contains("JSON values"));

    let long = Chat::new(vec![Message::user(""); 20_000]);
    let problem = byte_level(CHATML).render_chat(&long).unwrap_err();
    assert!(problem.to_string().contains("16384 messages"));
}
