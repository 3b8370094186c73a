use std::fs;

use super::*;

fn open(files: &[(&str, &str)]) -> crate::Result<Option<Tokenizer>> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), byte_level_json()).unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    Tokenizer::open(folder.path())
}

#[test]
fn templates_are_found_wherever_they_are_kept() {
    let config = (
        "tokenizer_config.json",
        "\u{feff}{\"chat_template\": \"config\"}",
    );
    let json = ("chat_template.json", r#"{"chat_template": "json"}"#);
    let jinja = ("chat_template.jinja", "jinja");
    for (files, expected) in [
        (&[config][..], "config"),
        (&[config, json], "json"),
        (&[config, json, jinja], "jinja"),
    ] {
        assert_eq!(
            open(files).unwrap().unwrap().template_source(),
            Some(expected)
        );
    }
}

#[test]
fn deepseek_v4_gets_the_template_that_it_is_published_without() {
    let config = ("config.json", r#"{"model_type": "deepseek_v4"}"#);
    let tokenizer = open(&[config]).unwrap().unwrap();
    let mut answer = Message::assistant("b");
    (answer.extra).insert("reasoning_content".into(), "hm".into());
    let mut chat = Chat::new([
        Message::system("s"),
        Message::user("a"),
        answer,
        Message::user("c"),
    ]);
    chat.variables = object(json!({"enable_thinking": true}));
    assert_eq!(
        tokenizer.render_chat(&chat).unwrap(),
        "s<｜User｜>a<｜Assistant｜></think>b<｜end▁of▁sentence｜><｜User｜>c<｜Assistant｜><think>"
    );
    chat.tools = vec![json!({"function": {"name": "f"}})];
    let text = tokenizer.render_chat(&chat).unwrap();
    assert!(
        text.contains("Schemas\n\n{\"name\": \"f\"}\n\nYou") && text.contains("<think>hm</think>b")
    );

    let own = open(&[config, ("chat_template.jinja", "own")]);
    assert_eq!(own.unwrap().unwrap().template_source(), Some("own"));
}

#[test]
fn the_config_names_tokens_and_templates() {
    let config = json!({
        "bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>", "pad_token": null,
        "chat_template": [
            {"name": "tool_use", "template": "{{ eos_token }}"},
            {"name": "default", "template": "{{ bos_token }}"},
        ],
    });
    let tokenizer = open(&[("tokenizer_config.json", &config.to_string())])
        .unwrap()
        .unwrap();
    assert_eq!(tokenizer.stop_tokens(), [259]);
    let mut chat = asking("");
    assert_eq!(tokenizer.encode_chat(&chat).unwrap(), [258]);
    chat.tools.push(json!({}));
    assert_eq!(tokenizer.encode_chat(&chat).unwrap(), [259]);
}

#[test]
fn a_missing_tokenizer_is_none_and_a_damaged_one_is_named() {
    assert!(
        Tokenizer::open(tempfile::tempdir().unwrap().path())
            .unwrap()
            .is_none()
    );
    let huge_id = r#"{"model": {"type": "BPE", "vocab": {"a": 4000000000}, "merges": []}}"#;
    let bad_merge = r#"{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}}"#;
    for file in [
        ("tokenizer.json", "{\"model\":"),
        ("tokenizer.json", huge_id),
        ("tokenizer.json", bad_merge),
        ("tokenizer_config.json", "["),
    ] {
        assert!(open(&[file]).unwrap_err().to_string().contains(file.0));
    }
}

#[test]
fn tokens_that_only_the_other_files_list_are_whole() {
    let config = json!({
        "added_tokens_decoder": {"263": added(263, "<tag>", false), "262": added(262, "<|stop|>", true),
                                 "259": added(259, "<|im_end|>", true)},
        "eos_token": "<|stop|>", "additional_special_tokens": ["<|more|>"],
    });
    let tokenizer = open(&[("tokenizer_config.json", &config.to_string())])
        .unwrap()
        .unwrap();
    let ids = tokenizer.encode("<tag><|stop|><|more|><|im_end|>").unwrap();
    assert_eq!(ids, [263, 262, 264, 259]);
    assert_eq!(tokenizer.decode(&ids), "<tag>");
    assert_eq!(tokenizer.stop_tokens(), [262]);

    let older = open(&[("added_tokens.json", r#"{"<b>": 263, "<a>": 262}"#)]);
    assert_eq!(
        older.unwrap().unwrap().encode("<a><b>").unwrap(),
        [262, 263]
    );
}
