//! The bytes that each token stands for.

use serde_json::Value;

/// Tokens in a vocabulary, which bounds the table. Published ones have up to 262,144.
const MAX_TOKENS: u32 = 1 << 22;

/// Every token's bytes, worked out once so that decoding is a copy.
pub(super) struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `i` is `bytes[bounds[i]..bounds[i + 1]]`.
    bounds: Vec<usize>,
    special: Vec<bool>,
    /// Whether encoding puts a space before the text, which decoding must take off.
    pub(super) leading_space: bool,
}

impl Vocabulary {
    pub(super) fn new(pipeline: &tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        let mut spelling = Spelling::default();
        spelling.read(&serde_json::to_value(pipeline.get_decoder())?)?;
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let tokens = pipeline.get_vocab(true);
        let last = tokens
            .values()
            .max()
            .copied()
            .ok_or("the vocabulary is empty")?;
        if last >= MAX_TOKENS {
            return Err(format!("token id {last} is over the limit of {MAX_TOKENS}").into());
        }
        let mut by_id = vec![""; last as usize + 1];
        for (token, &id) in &tokens {
            by_id[id as usize] = token;
        }

        let (mut bytes, mut bounds, mut special) = (Vec::new(), vec![0], Vec::new());
        for (id, token) in (0..).zip(by_id) {
            match added.get(&id) {
                Some(added) if added.special || spelling.byte_level => {
                    bytes.extend(added.content.bytes());
                }
                _ => spelling.write(token, &mut bytes),
            }
            bounds.push(bytes.len());
            special.push(added.get(&id).is_some_and(|added| added.special));
        }
        Ok(Self {
            bytes,
            bounds,
            special,
            leading_space: spelling.leading_space,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.special.len()
    }

    pub(super) fn bytes(&self, id: u32) -> &[u8] {
        match self.bounds.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub(super) fn is_special(&self, id: u32) -> bool {
        self.special.get(id as usize) == Some(&true)
    }
}

/// How a vocabulary writes bytes, as told by the `decoder` of its tokenizer.json.
#[derive(Default)]
struct Spelling {
    /// Each byte is one printable character, as in GPT-2.
    byte_level: bool,
    /// `<0x0A>` is a byte, as in SentencePiece.
    byte_fallback: bool,
    /// Tokens are words, with a space between them.
    words: bool,
    replacements: Vec<(String, String)>,
    leading_space: bool,
}

impl Spelling {
    fn read(&mut self, decoder: &Value) -> tokenizers::Result<()> {
        let text = |path| {
            decoder
                .pointer(path)
                .and_then(Value::as_str)
                .map(str::to_owned)
        };
        match decoder["type"].as_str() {
            None => (self.words, self.leading_space) = (true, true),
            Some("Sequence") => {
                let mut steps = decoder["decoders"].as_array().into_iter().flatten();
                steps.try_for_each(|step| self.read(step))?;
            }
            Some("ByteLevel") => self.byte_level = true,
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Fuse") => {}
            Some("Metaspace") => {
                self.replacements
                    .extend(text("/replacement").zip(Some(" ".into())));
                self.leading_space = decoder["prepend_scheme"] != "never";
            }
            Some("Replace") if text("/pattern/String").is_some() => {
                self.replacements
                    .extend(text("/pattern/String").zip(text("/content")));
            }
            Some("Strip") if decoder["content"] == " " && decoder["stop"] == 0 => {
                self.leading_space = decoder["start"] != 0;
            }
            Some(other) => return Err(format!("its {other} decoder is not supported").into()),
        }
        Ok(())
    }

    fn write(&self, token: &str, bytes: &mut Vec<u8>) {
        if self.words && !token.is_empty() {
            bytes.push(b' ');
        }
        if self.byte_level
            && token
                .chars()
                .all(|character| printed_byte(character).is_some())
        {
            bytes.extend(token.chars().filter_map(printed_byte));
        } else if let Some(byte) = fallback_byte(token).filter(|_| self.byte_fallback) {
            bytes.push(byte);
        } else {
            let replace = |token: String, (from, to): &(String, String)| token.replace(from, to);
            bytes.extend(
                self.replacements
                    .iter()
                    .fold(token.to_owned(), replace)
                    .bytes(),
            );
        }
    }
}

/// GPT-2 prints visible bytes as themselves, and the other 68, in order, from U+0100 on.
fn printed_byte(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        visible @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => visible,
        low @ 0x100..=0x120 => low - 0x100,
        middle @ 0x121..=0x142 => middle - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token
        .strip_prefix("<0x")?
        .strip_suffix('>')
        .filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
