//! SentencePiece's BPE, which always joins the pair that makes the token with the best score.

use std::collections::HashSet;

use tokenizers::{
    decoders::{byte_fallback::ByteFallback, sequence::Sequence},
    models::bpe::{BPE, Merges},
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

use super::{NORMAL, Tokens, UNKNOWN};
use crate::checkpoint::gguf::Metadata;

/// Finding a token's merges is quadratic in its length. SentencePiece itself stops at 512 letters.
const MAX_TOKEN_BYTES: usize = 2048;

pub(super) fn leads_with_space(metadata: &Metadata) -> bool {
    metadata
        .boolean("tokenizer.ggml.add_space_prefix")
        .unwrap_or(metadata.string("tokenizer.ggml.model") == Some("llama"))
}

pub(super) fn build(tokens: &Tokens) -> tokenizers::Result<tokenizers::Tokenizer> {
    with_merges(tokens, merges(tokens)?)
}

/// Gemma's files list their merges, and have no scores to find them from.
pub(super) fn with_merges(
    tokens: &Tokens,
    merges: Merges,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut model = BPE::builder()
        .vocab_and_merges(tokens.vocab(), merges)
        .byte_fallback(true);
    if let Some((_, text, _)) = tokens.used().find(|(_, _, kind)| *kind == UNKNOWN) {
        model = model.unk_token(text.into()).fuse_unk(true);
    }
    // Text after a control token gets a space unless it has one. Older templates count on that
    // space and newer ones write it, so both give the tokens that the model was trained on.
    let scheme = if leads_with_space(tokens.metadata) {
        PrependScheme::Always
    } else {
        PrependScheme::Never
    };
    let spaces = Metaspace::new('▁', scheme, false);
    let mut pipeline = tokenizers::Tokenizer::new(model.build()?);
    pipeline
        .with_pre_tokenizer(Some(spaces.clone()))
        .with_decoder(Some(Sequence::new(vec![
            spaces.into(),
            ByteFallback::new().into(),
        ])));
    Ok(pipeline)
}

/// Every way to make a token out of two others, best first.
fn merges(tokens: &Tokens) -> tokenizers::Result<Merges> {
    let scores = tokens.metadata.floats("tokenizer.ggml.scores");
    let scores = scores.filter(|scores| scores.len() == tokens.texts.len());
    let scores = scores.ok_or("its tokenizer does not have a score for each token")?;
    let normal = || tokens.used().filter(|(_, _, kind)| *kind == NORMAL);
    let texts: HashSet<&str> = normal().map(|(_, text, _)| text).collect();

    let mut merges = Vec::new();
    for (id, text, _) in normal() {
        if text.len() > MAX_TOKEN_BYTES {
            return Err(format!("its token {id} is over {MAX_TOKEN_BYTES} bytes long").into());
        }
        let splits = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
        let known = splits.filter(|(left, right)| texts.contains(left) && texts.contains(right));
        merges.extend(known.map(|(left, right)| (scores[id as usize], left, right)));
    }
    // Runs of spaces share one score. Taking the longest first grows a run from its left.
    let sizes = |&(_, left, right): &(f32, &str, &str)| (left.len(), right.len());
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(sizes(b).cmp(&sizes(a))));
    Ok(merges
        .into_iter()
        .map(|(_, left, right)| (left.into(), right.into()))
        .collect())
}
