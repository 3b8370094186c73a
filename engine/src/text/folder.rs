//! The tokenizer files of a checkpoint folder.

use std::{collections::BTreeMap, fs, io::ErrorKind, panic, path::Path};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::{Tokenizer, template::TemplateSources, tokenizer::Settings};
use crate::{Error, Result};

const NAMED_TOKENS: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];

pub(super) fn open(folder: &Path) -> Result<Option<Tokenizer>> {
    let path = folder.join("tokenizer.json");
    let Some(json) = read_text(&path)? else {
        return Ok(None);
    };
    let mut config = read_object(&folder.join("special_tokens_map.json"))?;
    config.extend(read_object(&folder.join("tokenizer_config.json"))?);
    let templates = read_templates(folder, &config)?;
    let listed = listed_tokens(&config, &read_object(&folder.join("added_tokens.json"))?);
    let tokenizer = configure(&json, &config, listed, templates);
    tokenizer.map(Some).map_err(|problem| Error::Checkpoint {
        path,
        problem: problem.to_string(),
    })
}

pub(super) fn parse_pipeline(json: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    // The library panics on a merge that is longer than every token.
    let mut pipeline: tokenizers::Tokenizer = panic::catch_unwind(|| json.parse())
        .map_err(|_| "its merges do not fit its vocabulary")??;
    // These are left over from training, and would silently change a prompt.
    pipeline.with_truncation(None)?.with_padding(None);
    Ok(pipeline)
}

fn configure(
    json: &str,
    config: &Map<String, Value>,
    listed: Vec<AddedToken>,
    templates: TemplateSources,
) -> tokenizers::Result<Tokenizer> {
    let mut pipeline = parse_pipeline(json)?;
    let known = pipeline.get_added_vocabulary().get_vocab();
    let new: Vec<_> = listed
        .into_iter()
        .filter(|token| !known.contains_key(&token.content))
        .collect();
    pipeline.add_tokens(new)?;
    let mut settings = Settings {
        templates,
        ..Settings::default()
    };
    for name in NAMED_TOKENS {
        let Some(token) = config.get(name).and_then(token_text) else {
            continue;
        };
        settings.named_tokens.insert(name.into(), token.into());
        make_special(&mut pipeline, token)?;
        if name == "eos_token" {
            settings.stop_tokens.extend(pipeline.token_to_id(token));
        }
    }
    for name in ["additional_special_tokens", "extra_special_tokens"] {
        let list = config.get(name).and_then(Value::as_array);
        for token in list.into_iter().flatten().filter_map(token_text) {
            make_special(&mut pipeline, token)?;
        }
    }
    Tokenizer::assemble(pipeline, settings)
}

/// A token is its text, or an object that holds its text.
fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// A token that is not in the vocabulary gets the next free id, as in transformers.
fn make_special(pipeline: &mut tokenizers::Tokenizer, token: &str) -> tokenizers::Result<()> {
    let added = pipeline.get_added_vocabulary();
    if !added.is_special_token(token) {
        let known =
            (pipeline.token_to_id(token)).and_then(|id| added.get_added_tokens_decoder().get(&id));
        let token = known
            .cloned()
            .unwrap_or_else(|| AddedToken::from(token, true));
        pipeline.add_special_tokens([token.special(true)])?;
    }
    Ok(())
}

/// The added tokens of tokenizer_config.json, or else of the older added_tokens.json, by their ids.
fn listed_tokens(config: &Map<String, Value>, older: &Map<String, Value>) -> Vec<AddedToken> {
    let described = |(id, token): (&String, &Value)| {
        let flag = |name: &str| token[name].as_bool();
        let special = flag("special") == Some(true);
        let token = AddedToken::from(token_text(token)?, special)
            .normalized(flag("normalized").unwrap_or(!special))
            .single_word(flag("single_word") == Some(true))
            .lstrip(flag("lstrip") == Some(true))
            .rstrip(flag("rstrip") == Some(true));
        Some((id.parse().ok()?, token))
    };
    let plain = |(text, id): (&String, &Value)| Some((id.as_u64()?, AddedToken::from(text, false)));
    let by_id: BTreeMap<u64, _> = match config
        .get("added_tokens_decoder")
        .and_then(Value::as_object)
    {
        Some(tokens) => tokens.iter().filter_map(described).collect(),
        None => older.iter().filter_map(plain).collect(),
    };
    by_id.into_values().collect()
}

/// A template in a file of its own wins over one in tokenizer_config.json.
fn read_templates(folder: &Path, config: &Map<String, Value>) -> Result<TemplateSources> {
    if let Some(default) = read_text(&folder.join("chat_template.jinja"))? {
        let tool_use = read_text(&folder.join("additional_chat_templates/tool_use.jinja"))?;
        return Ok(TemplateSources {
            default: Some(default),
            tool_use,
        });
    }
    let separate = read_object(&folder.join("chat_template.json"))?;
    Ok(
        match separate
            .get("chat_template")
            .or(config.get("chat_template"))
        {
            Some(Value::String(source)) => TemplateSources {
                default: Some(source.clone()),
                tool_use: None,
            },
            Some(Value::Array(list)) => {
                let named = |name: &str| {
                    let entry = list.iter().find(|entry| entry["name"] == name)?;
                    entry["template"].as_str().map(str::to_owned)
                };
                TemplateSources {
                    default: named("default"),
                    tool_use: named("tool_use"),
                }
            }
            _ => {
                let model = read_object(&folder.join("config.json")).unwrap_or_default();
                let model_type = model.get("model_type").and_then(Value::as_str);
                TemplateSources::built_in(model_type.unwrap_or_default())
            }
        },
    )
}

/// The text of a file, or nothing if there is no such file.
fn read_text(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::Io {
            path: path.into(),
            cause,
        }),
    }
}

fn read_object(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(read_text(path)?.as_deref().unwrap_or("{}")).map_err(|problem| {
        Error::Checkpoint {
            path: path.into(),
            problem: problem.to_string(),
        }
    })
}
