use super::*;

fn render(template: &str) -> crate::Result<String> {
    let mut chat = asking("hi");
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
