//! `/tokenize`, `/detokenize` and `/tokenizer_info`, for clients of vLLM and of llama.cpp alike.

use serde_json::{Value, json};

use super::{Service, fields::Fields, openai};
use crate::server::error::{ApiError, Result};

pub(super) fn tokenize(service: &Service, fields: &mut Fields) -> Result<Value> {
    let generator = &service.generator;
    let add_special = fields
        .take("add_special_tokens")?
        .or(fields.take("add_special")?);
    let ids = if fields.peek("messages").is_some() {
        let chat = openai::take_chat(fields)?;
        generator.tokenize_chat(chat, &openai::take_tools(fields)?)?
    } else if let Some(text) = fields.take("content")? {
        // The two servers have opposite defaults.
        encode(service, text, add_special.unwrap_or(false))?
    } else {
        encode(
            service,
            fields.require("prompt")?,
            add_special.unwrap_or(true),
        )?
    };
    let with_piece = |&id: &u32| {
        let bytes = generator.tokenizer.token_bytes(id);
        let piece = str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from);
        json!({"id": id, "piece": piece})
    };
    let tokens = match fields.flag("with_pieces")? {
        true => ids.iter().map(with_piece).collect(),
        false => json!(ids),
    };
    Ok(json!({"tokens": tokens, "count": ids.len(), "max_model_len": generator.model.context}))
}

/// `add_special` keeps the beginning-of-text token that the model may want.
fn encode(service: &Service, text: String, add_special: bool) -> Result<Vec<u32>> {
    let ids = service.generator.tokenize(text.into())?;
    if add_special {
        return Ok(ids);
    }
    let opening = service.generator.tokenize("".into())?;
    Ok(ids.strip_prefix(&opening[..]).unwrap_or(&ids).to_vec())
}

pub(super) fn detokenize(service: &Service, fields: &mut Fields) -> Result<Value> {
    let generator = &service.generator;
    let ids: Vec<u32> = fields.require("tokens")?;
    let vocabulary = generator.model.vocabulary.max(generator.tokenizer.len());
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
        let problem = format!("id {id} is out of range: the vocabulary has {vocabulary} tokens");
        return Err(ApiError::invalid("tokens", problem));
    }
    let mut decoder = generator.tokenizer.stream(&[]).keeping_special_tokens();
    let mut text: String = ids.iter().map(|&id| decoder.push(id)).collect();
    text += &decoder.finish();
    Ok(json!({"content": text, "prompt": text}))
}

impl Service {
    /// What lm-evaluation-harness needs in order to do without a tokenizer of its own.
    pub(in crate::server) fn tokenizer_info(&self) -> Result<Value> {
        let generator = &self.generator;
        let tokenizer = &generator.tokenizer;
        let name = |&id: &u32| String::from_utf8_lossy(tokenizer.token_bytes(id));
        let end = (tokenizer.stop_tokens().first()).or(generator.model.stop_tokens.first());
        Ok(json!({
            "bos_token": generator.tokenize("".into())?.first().map(name),
            "eos_token": end.map(name),
            "chat_template": tokenizer.template_source(),
        }))
    }
}
