//! The tokenizer files of a checkpoint folder.

use std::{fs, io::ErrorKind, panic, path::Path};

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
    let tokenizer = configure(&json, &config, templates);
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
    templates: TemplateSources,
) -> tokenizers::Result<Tokenizer> {
    let mut pipeline = parse_pipeline(json)?;
    let mut settings = Settings {
        templates,
        ..Settings::default()
    };
    for name in NAMED_TOKENS {
        // A token is its text, or an object that holds its text.
        let token = config
            .get(name)
            .map(|token| token.get("content").unwrap_or(token));
        let Some(token) = token.and_then(Value::as_str) else {
            continue;
        };
        settings.named_tokens.insert(name.into(), token.into());
        let Some(id) = pipeline.token_to_id(token) else {
            continue;
        };
        let added = pipeline
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .get(&id)
            .cloned();
        let added = added.unwrap_or_else(|| AddedToken::from(token, true));
        if !pipeline.get_added_vocabulary().is_special_token(token) {
            pipeline.add_special_tokens([added.special(true)])?;
        }
        if name == "eos_token" {
            settings.stop_tokens.push(id);
        }
    }
    Tokenizer::assemble(pipeline, settings)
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
            _ => TemplateSources::default(),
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
