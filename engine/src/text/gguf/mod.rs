//! The tokenizer inside a GGUF file.

mod byte_level;
mod sentence_piece;

use std::path::Path;

use tokenizers::{
    AddedToken,
    models::bpe::{Merges, Vocab},
    processors::template::{SpecialToken, TemplateProcessing},
};

use super::{Tokenizer, template::TemplateSources, tokenizer::Settings};
use crate::{Error, Result, checkpoint::gguf::Metadata};

/// The values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

pub(super) fn open(path: &Path) -> Result<Option<Tokenizer>> {
    build(&Metadata::read(path)?).map_err(|problem| Error::Checkpoint {
        path: path.into(),
        problem: problem.to_string(),
    })
}

fn build(metadata: &Metadata) -> tokenizers::Result<Option<Tokenizer>> {
    let model = match metadata.string("tokenizer.ggml.model") {
        None | Some("none" | "no_vocab") => return Ok(None),
        Some(model @ ("gpt2" | "llama" | "gemma4")) => model,
        Some(other) => return Err(format!("its {other:?} tokenizer is not supported").into()),
    };
    let tokens = Tokens::read(metadata)?;
    let (mut pipeline, usually_adds_bos) = match model {
        "gpt2" => byte_level::build(&tokens)?,
        "gemma4" => (
            sentence_piece::with_merges(&tokens, tokens.merges()?)?,
            true,
        ),
        _ => (sentence_piece::build(&tokens)?, true),
    };
    pipeline.add_tokens(tokens.added())?;
    pipeline.with_post_processor(Some(tokens.framing(usually_adds_bos)?));

    let template = |key| metadata.string(key).map(str::to_owned);
    let mut settings = Settings {
        templates: TemplateSources {
            default: template("tokenizer.chat_template"),
            tool_use: template("tokenizer.chat_template.tool_use"),
        },
        always_leads_with_space: model == "llama" && sentence_piece::leads_with_space(metadata),
        chat_start: tokens
            .added_around("bos", usually_adds_bos)?
            .map(|(id, _)| id),
        ..Settings::default()
    };
    for (name, role) in [
        ("bos", "bos"),
        ("eos", "eos"),
        ("unk", "unknown"),
        ("pad", "padding"),
    ] {
        if let Some((_, text)) = tokens.with_role(role)? {
            settings
                .named_tokens
                .insert(format!("{name}_token"), text.into());
        }
    }
    settings
        .stop_tokens
        .extend(tokens.with_role("eos")?.map(|(id, _)| id));
    Tokenizer::assemble(pipeline, settings).map(Some)
}

/// The file's list of tokens.
struct Tokens<'a> {
    metadata: &'a Metadata,
    texts: &'a [String],
    kinds: Vec<i64>,
}

impl<'a> Tokens<'a> {
    fn read(metadata: &'a Metadata) -> tokenizers::Result<Self> {
        let texts = metadata
            .strings("tokenizer.ggml.tokens")
            .ok_or("its tokenizer has no tokens")?;
        let kinds = metadata.integers("tokenizer.ggml.token_type");
        let kinds = kinds.unwrap_or_else(|| vec![NORMAL; texts.len()]);
        if kinds.len() != texts.len() {
            return Err(format!("it has {} tokens but {} types", texts.len(), kinds.len()).into());
        }
        Ok(Self {
            metadata,
            texts,
            kinds,
        })
    }

    /// Each token's id, text and kind, without those that only pad the vocabulary.
    fn used(&self) -> impl Iterator<Item = (u32, &'a str, i64)> {
        let all = (0..).zip(self.texts).zip(&self.kinds);
        all.map(|((id, text), &kind)| (id, text.as_str(), kind))
            .filter(|token| token.2 != UNUSED)
    }

    fn vocab(&self) -> Vocab {
        self.used()
            .map(|(id, text, _)| (text.to_owned(), id))
            .collect()
    }

    /// The file's own list of merges.
    fn merges(&self) -> tokenizers::Result<Merges> {
        let longest = self
            .used()
            .map(|(_, text, _)| text.len())
            .max()
            .unwrap_or(0);
        let merges = self.metadata.strings("tokenizer.ggml.merges");
        let merges = merges.ok_or("its tokenizer has no merges")?.iter();
        let pair = |merge: &String| match merge.split_once(' ') {
            Some((left, right)) if merge.len() <= longest + 1 => Ok((left.into(), right.into())),
            _ => Err(format!("its merge {merge:.100} makes no token").into()),
        };
        merges.map(pair).collect()
    }

    /// The tokens that are found in a text before it is split into words.
    fn added(&self) -> impl Iterator<Item = AddedToken> {
        let role = |role| {
            self.metadata
                .integer(&format!("tokenizer.ggml.{role}_token_id"))
        };
        let ends = [role("bos"), role("eos")];
        self.used().filter_map(move |(id, text, kind)| {
            let special = matches!(kind, UNKNOWN | CONTROL) || ends.contains(&Some(id.into()));
            (special || kind == USER_DEFINED)
                .then(|| AddedToken::from(text, special).normalized(false))
        })
    }

    fn with_role(&self, role: &str) -> tokenizers::Result<Option<(u32, &'a str)>> {
        let Some(id) = self
            .metadata
            .integer(&format!("tokenizer.ggml.{role}_token_id"))
        else {
            return Ok(None);
        };
        match u32::try_from(id)
            .ok()
            .and_then(|id| Some((id, self.texts.get(id as usize)?)))
        {
            Some((id, text)) => Ok(Some((id, text))),
            // Converters write -1, signed or not, for a token that the model lacks.
            None if id == -1 || id == i64::from(u32::MAX) => Ok(None),
            None => Err(format!("its {role} token, {id}, is not in its vocabulary").into()),
        }
    }

    /// The token with this role, if the file wants it added to a prompt.
    fn added_around(
        &self,
        role: &str,
        usually: bool,
    ) -> tokenizers::Result<Option<(u32, &'a str)>> {
        let wanted = self
            .metadata
            .boolean(&format!("tokenizer.ggml.add_{role}_token"));
        Ok(self.with_role(role)?.filter(|_| wanted.unwrap_or(usually)))
    }

    /// What goes before and after a raw prompt.
    fn framing(&self, usually_adds_bos: bool) -> tokenizers::Result<TemplateProcessing> {
        let (mut order, mut tokens) = (vec!["$A"], Vec::new());
        for (role, usually) in [("bos", usually_adds_bos), ("eos", false)] {
            if let Some((id, text)) = self.added_around(role, usually)? {
                order.insert(if role == "bos" { 0 } else { order.len() }, role);
                tokens.push(SpecialToken::new(role.into(), vec![id], vec![text.into()])?);
            }
        }
        Ok(TemplateProcessing::builder()
            .try_single(order)?
            .special_tokens(tokens)
            .build()?)
    }
}
