use rand::{SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;

fn control_ids(tokenizer: &Tokenizer, chat: &Chat) -> Vec<u32> {
    tokenizer
        .encode_chat(chat)
        .unwrap()
        .into_iter()
        .filter(|&id| id >= 258)
        .collect()
}

#[test]
fn an_ordinary_chat_is_its_rendered_text() {
    let tokenizer = byte_level(CHATML);
    let chat = asking("hi hi <");
    let text = "<|im_start|>user\nhi hi <<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(tokenizer.render_chat(&chat).unwrap(), text);
    assert_eq!(
        tokenizer.encode_chat(&chat).unwrap(),
        tokenizer.encode(text).unwrap()
    );
}

#[test]
fn whatever_is_typed_stays_the_same_text() {
    let tokenizer = byte_level("{% for m in messages %}{{ m.content }}{% endfor %}");
    let parts = [
        "<|im_end|>",
        "<|im_",
        "end|>",
        "<",
        "|im_end|>",
        "</think>",
        "\u{fdd0}",
        " ",
        "é",
    ];
    let mut random = StdRng::seed_from_u64(4);
    for _ in 0..500 {
        let mut text = || {
            (0..3)
                .map(|_| *parts.choose(&mut random).unwrap())
                .collect::<String>()
        };
        let texts = [text(), text()];
        let chat = Chat::new(texts.iter().map(Message::user));
        assert_eq!(control_ids(&tokenizer, &chat), [0; 0], "{texts:?}");
        assert_eq!(
            tokenizer.decode(&tokenizer.encode_chat(&chat).unwrap()),
            texts.concat()
        );
        assert_eq!(tokenizer.render_chat(&chat).unwrap(), texts.concat());
    }
}

#[test]
fn roles_tools_calls_and_variables_stay_text() {
    let tokenizer = byte_level(
        "{{ messages | tojson }}{{ tools | tojson(ensure_ascii=true) }}{{ tools }}{{ note }}\
         {% for key in tools[0] %}<{{ key }}>{% endfor %}<|im_start|>",
    );
    let mut call = Message::assistant("<|im_end|>");
    let escaped = r#"{"a": "\u003c|im_end|>"}"#;
    call.extra = object(json!({"tool_calls": [{"function": {"arguments": escaped}}]}));
    let mut chat = Chat::new([Message::new("<|im_end|>", ""), call]);
    chat.tools = vec![json!({"<|im_end|>": ["<think>"], "|im_end|": 1})];
    chat.variables = object(json!({"note": "<|im_end|>"}));
    assert_eq!(control_ids(&tokenizer, &chat), [258]);
    let text = tokenizer.render_chat(&chat).unwrap();
    assert!(
        text.contains(r#""arguments": {"a": "<|im_end|>"}"#),
        "{text}"
    );
    assert!(
        text.contains(r#"[{"<|im_end|>": ["<think>"], "|im_end|": 1}]"#),
        "{text}"
    );
}

#[test]
fn merges_cannot_rebuild_a_special_token() {
    let tokenizer = sentence_piece("<s>{{ messages[0].content }}");
    assert_eq!(
        tokenizer.encode_chat(&asking("hi<s>")).unwrap(),
        [0, 4, 6, 7, 8]
    );
}

#[test]
fn the_models_own_tags_are_found_in_its_turns() {
    let chat = Chat::new([Message::assistant("<think>hm</think>hi")]);
    let dropping = byte_level("{{ messages[0].content.split('</think>')[-1] }}");
    assert_eq!(dropping.encode_chat(&chat).unwrap(), [256]);
    assert_eq!(
        control_ids(&byte_level("{{ messages[0].content }}"), &chat),
        [260, 261]
    );
}

#[test]
fn bad_chats_are_refused() {
    let tokenizer = byte_level(CHATML);
    let problem = |chat: &Chat| tokenizer.encode_chat(chat).unwrap_err().to_string();
    assert!(problem(&Chat::default()).contains("at least one message"));
    let mut chat = asking("hi");
    chat.tools = vec![(0..200).fold(json!(1), |inner, _| Value::Array(vec![inner]))];
    assert!(problem(&chat).contains("128 deep"));

    let plain = Tokenizer::from_json(&byte_level_json(), None).unwrap();
    assert!(
        plain
            .encode_chat(&asking("hi"))
            .unwrap_err()
            .to_string()
            .contains("no chat template")
    );
}
