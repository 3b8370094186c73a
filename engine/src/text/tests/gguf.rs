use super::*;

/// A value's GGUF type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    let count = |count: usize| (count as u64).to_le_bytes();
    match value {
        Value::Bool(flag) => (7, vec![(*flag).into()]),
        Value::Number(n) if n.is_i64() => (11, n.as_i64().unwrap().to_le_bytes().into()),
        Value::Number(n) => (12, n.as_f64().unwrap().to_le_bytes().into()),
        Value::String(text) => (8, [&count(text.len()), text.as_bytes()].concat()),
        list => {
            let (kinds, items): (Vec<_>, Vec<_>) =
                list.as_array().unwrap().iter().map(encode).unzip();
            (
                9,
                [
                    &kinds[0].to_le_bytes()[..],
                    &count(items.len()),
                    &items.concat(),
                ]
                .concat(),
            )
        }
    }
}

/// Opens a file with these keys, which are under `tokenizer.ggml` unless they have a dot.
fn open(base: Value, changes: Value) -> crate::Result<Option<Tokenizer>> {
    let mut entries = object(base);
    entries.extend(object(changes));
    entries.retain(|_, value| !value.is_null());
    let mut bytes = [
        &b"GGUF\x03\0\0\0"[..],
        &[0; 8],
        &(entries.len() as u64).to_le_bytes(),
    ]
    .concat();
    for (key, value) in entries {
        let key = if key.contains('.') {
            key
        } else {
            format!("tokenizer.ggml.{key}")
        };
        let (kind, body) = encode(&value);
        bytes.extend([encode(&key.into()).1, kind.to_le_bytes().into(), body].concat());
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Tokenizer::open(file.path())
}

fn byte_level_keys() -> Value {
    json!({
        "model": "gpt2", "pre": "qwen2", "bos_token_id": 0, "eos_token_id": 0,
        "tokens": ["<|end|>", "<think>", "a", "B", "aB", "1", "11", "Ġ", "ĠĠ", "'", "s", "a'", "[PAD12]"],
        "token_type": [3, 4, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 5],
        "merges": ["a B", "1 1", "Ġ Ġ", "a '"],
        "tokenizer.chat_template": "{{ messages[0].content }}<think>{{ eos_token }}",
    })
}

fn sentence_piece_keys() -> Value {
    json!({
        "model": "llama", "bos_token_id": 1, "eos_token_id": 2,
        "tokens": ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "▁a", "ab"],
        "token_type": [2, 3, 3, 6, 1, 1, 1, 1, 1],
        "scores": [0.0, 0.0, 0.0, 0.0, -5.0, -5.0, -5.0, -2.0, -1.0],
        "tokenizer.chat_template": "{{ bos_token }} a{{ eos_token }}a",
    })
}

#[test]
fn each_family_splits_in_its_own_way() {
    for (family, architecture, expected) in [
        ("olmo", "olmoe", "aB/ / /11/1/a/'/s"),
        ("refact", "granitemoe", "aB/ / /11/1/a/'/s"),
        ("smollm", "llama", "aB/  /1/1/1/a/'/s"),
        ("qwen2", "qwen3", "aB/ / /1/1/1/a/'/s"),
        ("qwen35", "qwen35", "aB/ / /1/1/1/a/'/s"),
        ("glm4", "glm4moe", "aB/ / /11/1/a/'/s"),
        ("deepseek-v3", "deepseek2", "aB/  /11/1/a/'/s"),
        ("joyai-llm", "deepseek4", "aB/  /11/1/a/'/s"),
        ("kimi-k2", "deepseek2", "a/B/ / /11/1/a'/s"),
        ("minimax-m2", "minimax-m2", "a/B/ / /11/1/a'/s"),
        ("llama-bpe", "arcee", "<|end|>/aB/ / /11/1/a/'/s"),
        ("pixtral", "nemotron_h_moe", "<|end|>/a/B/ / /1/1/1/a/'/s"),
        ("gpt-4o", "gpt-oss", "a/B/ / /11/1/a'/s"),
    ] {
        let changes = json!({"pre": family, "general.architecture": architecture});
        let tokenizer = open(byte_level_keys(), changes).unwrap().unwrap();
        let ids = tokenizer.encode("aB  111a's").unwrap();
        let pieces: Vec<&[u8]> = ids.iter().map(|&id| tokenizer.token_bytes(id)).collect();
        assert_eq!(
            String::from_utf8_lossy(&pieces.join(&b'/')),
            expected,
            "{family}"
        );
    }
}

#[test]
fn the_file_gives_the_template_and_the_control_tokens() {
    let changes = json!({"pre": "llama-bpe", "add_bos_token": false, "add_eos_token": true});
    let tokenizer = open(byte_level_keys(), changes).unwrap().unwrap();
    assert_eq!(tokenizer.encode("a").unwrap(), [2, 0]);
    assert_eq!(tokenizer.encode_chat(&asking("aB")).unwrap(), [4, 1, 0]);
    assert_eq!(tokenizer.decode(&[0, 1, 2, 12]), "<think>a");
    assert_eq!(tokenizer.stop_tokens(), [0]);
}

#[test]
fn a_chat_starts_with_one_beginning_token_if_the_file_asks_for_it() {
    for template in ["a", "{{ bos_token }}a"] {
        let changes = json!({"add_bos_token": true, "tokenizer.chat_template": template});
        let tokenizer = open(byte_level_keys(), changes).unwrap().unwrap();
        assert_eq!(tokenizer.encode_chat(&asking("")).unwrap(), [0, 2]);
    }
}

#[test]
fn gemma_merges_by_its_list() {
    let changes = json!({"model": "gemma4", "scores": null, "merges": ["▁ a", "a b"]});
    let tokenizer = open(sentence_piece_keys(), changes).unwrap().unwrap();
    assert_eq!(tokenizer.encode("ab ab\n").unwrap(), [1, 8, 7, 6, 3]);
    assert_eq!(tokenizer.decode(&[7, 6]), " ab");
}

#[test]
fn sentence_piece_merges_by_score() {
    let tokenizer = open(sentence_piece_keys(), json!({})).unwrap().unwrap();
    assert_eq!(tokenizer.encode("ab a\n").unwrap(), [1, 4, 8, 7, 3]);
    assert_eq!(tokenizer.encode(" a").unwrap(), [1, 4, 7]);
    assert_eq!(tokenizer.decode(&[1, 4, 7, 3]), " a\n");
    assert_eq!(tokenizer.encode_chat(&asking("")).unwrap(), [1, 7, 2, 7]);

    let bare = open(sentence_piece_keys(), json!({"add_space_prefix": false}))
        .unwrap()
        .unwrap();
    assert_eq!(bare.encode("a a").unwrap(), [1, 5, 7]);
    assert_eq!(bare.decode(&[7]), " a");
}

#[test]
fn what_is_unknown_or_damaged_is_refused_by_name() {
    assert!(open(json!({"model": "none"}), json!({})).unwrap().is_none());
    for (changes, expected) in [
        (json!({"pre": "chameleon"}), "\"chameleon\""),
        (json!({"pre": null}), "pre-tokenizer"),
        (json!({"model": "bert"}), "\"bert\""),
        (json!({"model": "llama"}), "score"),
        (json!({"tokens": null}), "no tokens"),
        (json!({"token_type": [1]}), "13 tokens but 1 types"),
        (json!({"merges": ["<|end|> <|end|>"]}), "makes no token"),
        (json!({"merges": ["B a"]}), "Ba"),
        (json!({"eos_token_id": 13}), "eos token"),
    ] {
        let problem = open(byte_level_keys(), changes).unwrap_err().to_string();
        assert!(problem.contains(expected), "{problem}");
    }
}
