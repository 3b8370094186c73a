//! Byte-level BPE. A GGUF file gives only the name of its way of splitting text into words.

use tokenizers::{
    SplitDelimiterBehavior::Isolated,
    models::bpe::BPE,
    normalizers::NFC,
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
};

use super::Tokens;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BEFORE_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK: [&str; 3] = [
    THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    concat!(
        r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*",
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
];

/// What a family's tokenizer.json says and GGUF leaves out.
#[derive(Default)]
struct Family {
    /// Each splits further what the one before has split.
    patterns: Vec<String>,
    /// Text is put into Unicode's composed form first.
    composes: bool,
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    whole_words: bool,
    adds_bos: bool,
}

impl Family {
    fn named(name: &str, architecture: &str) -> Option<Self> {
        let splitting = |patterns| Self {
            patterns,
            ..Self::default()
        };
        Some(match name {
            // Granite 3 is filed under this name, but does not split digits first.
            "refact" if architecture.starts_with("granite") => splitting(vec![GPT2.into()]),
            "refact" | "starcoder" | "smollm" | "command-r" => {
                splitting(vec![DIGIT.into(), GPT2.into()])
            }
            "gpt-2" | "phi-2" | "granite-docling" => splitting(vec![GPT2.into()]),
            "olmo" | "mpt" => Self {
                composes: true,
                ..splitting(vec![GPT2.into()])
            },
            "qwen2" | "deepseek-r1-qwen" => Self {
                composes: true,
                ..splitting(words(DIGIT))
            },
            "qwen35" => Self {
                composes: true,
                ..splitting(words_with_marks())
            },
            "glm4" | "glm5" => Self {
                whole_words: true,
                ..splitting(words(THREE_DIGITS))
            },
            "deepseek-v3" | "joyai-llm" => splitting(DEEPSEEK.map(String::from).into()),
            "kimi-k2" => Self {
                whole_words: true,
                ..splitting(cased_words_and_han())
            },
            "minimax-m2" => Self {
                composes: true,
                ..splitting(cased_words(&format!("{CONTRACTION}?"), THREE_DIGITS))
            },
            "dbrx" | "smaug-bpe" => splitting(words(THREE_DIGITS)),
            "llama-bpe" | "llama3" | "llama-v3" => Self {
                whole_words: true,
                adds_bos: true,
                ..splitting(words(THREE_DIGITS))
            },
            "tekken" | "pixtral" => Self {
                whole_words: true,
                adds_bos: true,
                ..splitting(cased_words("", DIGIT))
            },
            "gpt-4o" => Self {
                whole_words: true,
                ..splitting(cased_words(&format!("{CONTRACTION}?"), THREE_DIGITS))
            },
            _ => return None,
        })
    }
}

/// GPT-4's pattern.
fn words(number: &str) -> Vec<String> {
    vec![format!(
        r"{CONTRACTION}|{BEFORE_WORD}\p{{L}}+|{number}|{SYMBOLS}[\r\n]*|{SPACES}"
    )]
}

/// The same, with combining marks as part of a word.
fn words_with_marks() -> Vec<String> {
    let symbols = r" ?[^\s\p{L}\p{M}\p{N}]+";
    vec![format!(
        r"{CONTRACTION}|{BEFORE_WORD}[\p{{L}}\p{{M}}]+|{DIGIT}|{symbols}[\r\n]*|{SPACES}"
    )]
}

/// Kimi's pattern: nearly GPT-4o's, with runs of Chinese characters apart.
fn cased_words_and_han() -> Vec<String> {
    let [upper, lower] = [UPPER, LOWER].map(|letters| format!(r"[{letters}&&[^\p{{Han}}]]"));
    let words = [format!("{upper}*{lower}+"), format!("{upper}+{lower}*")]
        .map(|letters| format!("{BEFORE_WORD}{letters}{CONTRACTION}?"))
        .join("|");
    vec![format!(
        r"\p{{Han}}+|{words}|{THREE_DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}"
    )]
}

/// GPT-4o's pattern, which also starts a word at a capital.
fn cased_words(ending: &str, number: &str) -> Vec<String> {
    let lower = format!("{BEFORE_WORD}{UPPER}*{LOWER}+{ending}");
    let upper = format!("{BEFORE_WORD}{UPPER}+{LOWER}*{ending}");
    vec![format!(
        r"{lower}|{upper}|{number}|{SYMBOLS}[\r\n/]*|{SPACES}"
    )]
}

/// The pipeline, and whether its family starts a raw prompt with the beginning-of-text token.
pub(super) fn build(tokens: &Tokens) -> tokenizers::Result<(tokenizers::Tokenizer, bool)> {
    let metadata = tokens.metadata;
    let name = metadata
        .string("tokenizer.ggml.pre")
        .filter(|name| *name != "default");
    let name = name.ok_or("it does not name its pre-tokenizer: get a newer conversion")?;
    let family = Family::named(
        name,
        metadata.string("general.architecture").unwrap_or_default(),
    )
    .ok_or_else(|| format!("its pre-tokenizer, {name:?}, is not supported"))?;

    let model = BPE::builder()
        .vocab_and_merges(tokens.vocab(), tokens.merges()?)
        .ignore_merges(family.whole_words);

    let bytes = ByteLevel::new(false, false, false);
    let split = |pattern| Ok(Split::new(SplitPattern::Regex(pattern), Isolated, false)?.into());
    let steps = family
        .patterns
        .into_iter()
        .map(split)
        .chain([Ok(bytes.into())]);
    let mut pipeline = tokenizers::Tokenizer::new(model.build()?);
    pipeline
        .with_normalizer(family.composes.then_some(NFC))?
        .with_pre_tokenizer(Some(Sequence::new(
            steps.collect::<tokenizers::Result<_>>()?,
        )))
        .with_decoder(Some(bytes));
    Ok((pipeline, family.adds_bos))
}
