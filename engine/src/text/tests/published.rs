//! Checks against published files, which stay outside the project. docs/text.md says how to run them.

use std::{env, fs, path::Path};

use super::*;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("set {name}"))
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn chat_of(case: &Value) -> Chat {
    let mut chat = Chat::new(
        case["messages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|fields| Message {
                role: fields["role"].as_str().unwrap().into(),
                content: fields["content"].as_str().unwrap().into(),
                extra: object(fields.clone()),
            }),
    );
    chat.tools = case["tools"].as_array().cloned().unwrap_or_default();
    chat.variables = case["variables"].as_object().cloned().unwrap_or_default();
    chat
}

#[test]
#[ignore = "needs PARTITA_TOKENIZER, a checkpoint, and PARTITA_REFERENCE, its reference answers"]
fn a_checkpoint_gives_the_reference_ids() {
    let tokenizer = Tokenizer::open(variable("PARTITA_TOKENIZER").as_ref())
        .unwrap()
        .unwrap();
    let reference = read_json(variable("PARTITA_REFERENCE"));
    for case in reference["texts"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(json!(ids), case["ids"], "{text:?}");
        assert_eq!(tokenizer.decode(&ids), text);
    }
    for case in reference["chats"].as_array().unwrap() {
        assert_eq!(
            json!(tokenizer.encode_chat(&chat_of(case)).unwrap()),
            case["prompt_ids"]
        );
    }
}

#[test]
#[ignore = "needs PARTITA_RENDERINGS, the output of render_templates.py"]
fn templates_render_as_in_transformers() {
    let cases = read_json(variable("PARTITA_RENDERINGS"));
    let mut differences = 0;
    for case in cases.as_array().unwrap() {
        let rendered =
            byte_level(case["template"].as_str().unwrap()).render_verbatim(&chat_of(case));
        if rendered.as_deref().ok() != case["text"].as_str() {
            differences += 1;
            println!(
                "{}\n  ours:   {rendered:?}\n  theirs: {}",
                case["name"], case["text"]
            );
        }
    }
    assert_eq!(differences, 0);
}

#[test]
#[ignore = "needs PARTITA_VOCABULARIES, the models folder of the llama.cpp source"]
fn gguf_vocabularies_give_the_expected_ids() {
    let folder = variable("PARTITA_VOCABULARIES");
    let mut compared = 0;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path().display().to_string();
        let Some(path) = path.strip_suffix(".out") else {
            continue;
        };
        let name = path.rsplit("ggml-vocab-").next().unwrap();
        let name = name.trim_end_matches(".gguf");
        // Partita runs no model that has these.
        if [
            "bert-bge",
            "deepseek-coder",
            "deepseek-llm",
            "falcon",
            "phi-3",
        ]
        .contains(&name)
        {
            continue;
        }
        compared += 1;
        let tokenizer = Tokenizer::open(path.as_ref()).unwrap().unwrap();
        let read = |ending| fs::read_to_string(format!("{path}.{ending}")).unwrap();
        let (texts, answers) = (read("inp"), read("out"));
        let texts: Vec<&str> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), answers.lines().count());
        let beginning = tokenizer.encode("").unwrap().len();
        for (text, answer) in texts.into_iter().zip(answers.lines()) {
            let expected: Vec<u32> = answer
                .split_whitespace()
                .map(|id| id.parse().unwrap())
                .collect();
            assert_eq!(tokenizer.decode(&expected), text, "{name}");
            // transformers composes accents for this family first, and llama.cpp does not.
            if name == "qwen35" && text.contains(|it| ('\u{300}'..'\u{370}').contains(&it)) {
                continue;
            }
            assert_eq!(
                tokenizer.encode(text).unwrap()[beginning..],
                expected,
                "{name}: {text:?}"
            );
        }
    }
    assert!(compared > 0);
}
