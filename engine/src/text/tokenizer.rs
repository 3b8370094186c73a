//! A model's tokenizer and chat template.

use std::{fmt, path::Path, sync::Arc};

use serde_json::{Map, Value};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use super::{
    Chat, Message, TextStream, folder, gguf,
    guard::{self, Guard, Power},
    reshape,
    template::{Failure, Template, TemplateSources},
    vocabulary::Vocabulary,
};
use crate::{Error, Result};

/// Shows where a message that is to be continued ends. Its space tells whether the template trims.
const END_OF_PROMPT: &str = "endofpromptmark ";

/// Turns text and chats into tokens, and tokens into text. Clones share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    pipeline: Arc<tokenizers::Tokenizer>,
    vocabulary: Arc<Vocabulary>,
    guard: Arc<Guard>,
    template: Option<Template>,
    settings: Settings,
}

/// What a checkpoint says about its tokenizer besides the vocabulary.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) templates: TemplateSources,
    /// `bos_token` and the like, for the template.
    pub(super) named_tokens: Map<String, Value>,
    pub(super) stop_tokens: Vec<u32>,
    /// SentencePiece puts its space before a raw prompt even if that starts with one.
    pub(super) always_leads_with_space: bool,
    /// The token that a chat must start with, whether or not its template writes it.
    pub(super) chat_start: Option<u32>,
}

impl Tokenizer {
    /// Reads the tokenizer of a checkpoint folder or a GGUF file, if it has one.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let kind = path.metadata().map_err(|cause| Error::Io {
            path: path.into(),
            cause,
        })?;
        if kind.is_dir() {
            folder::open(path)
        } else {
            gguf::open(path)
        }
    }

    /// Builds a tokenizer from the text of a tokenizer.json, and a chat template in Jinja.
    #[doc(hidden)]
    pub fn from_json(tokenizer_json: &str, chat_template: Option<&str>) -> Result<Self> {
        let mut settings = Settings::default();
        settings.templates.default = chat_template.map(str::to_owned);
        folder::parse_pipeline(tokenizer_json)
            .and_then(|pipeline| Self::assemble(pipeline, settings))
            .map_err(|problem| Error::Input(format!("the tokenizer is not valid: {problem}")))
    }

    pub(super) fn assemble(
        pipeline: tokenizers::Tokenizer,
        settings: Settings,
    ) -> tokenizers::Result<Self> {
        let vocabulary = Vocabulary::new(&pipeline)?;
        let added = pipeline
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .values();
        let guard = Guard::new(added.map(|token| (token.content.as_str(), token.special)));
        let template = Template::new(&settings.templates);
        Ok(Self(Arc::new(Shared {
            pipeline: pipeline.into(),
            vocabulary: vocabulary.into(),
            guard: guard.into(),
            template,
            settings,
        })))
    }

    /// This tokenizer with another chat template, in Jinja.
    pub fn with_template(&self, source: &str) -> Result<Self> {
        let mut settings = self.0.settings.clone();
        settings.templates = TemplateSources {
            default: Some(source.into()),
            tool_use: None,
        };
        let template = Template::new(&settings.templates);
        template.iter().try_for_each(Template::check)?;
        Ok(Self(Arc::new(Shared {
            pipeline: self.0.pipeline.clone(),
            vocabulary: self.0.vocabulary.clone(),
            guard: self.0.guard.clone(),
            template,
            settings,
        })))
    }

    /// The tokens of a raw prompt, after a beginning-of-text token if the model wants one.
    /// Control tokens that are spelt out in `text` become control tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let doubled = self.0.settings.always_leads_with_space && text.starts_with(' ');
        let text = if doubled { &format!(" {text}") } else { text };
        let encoding = self
            .0
            .pipeline
            .encode_fast(text, true)
            .map_err(cannot_encode)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The tokens of a chat, up to where the model's answer begins.
    /// Control tokens that are typed into a message, a tool or a variable stay text.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let text = self.render_protected(chat)?;
        let mut ids = self.encode_protected(&text).map_err(cannot_encode)?;
        if let Some(start) = (self.0.settings.chat_start).filter(|id| ids.first() != Some(id)) {
            ids.insert(0, start);
        }
        Ok(ids)
    }

    /// The text of [`encode_chat`](Self::encode_chat), for people to read. Encoding this instead
    /// would obey the control tokens that were typed into it.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let mut text = self.render_protected(chat)?;
        text.retain(guard::typed());
        Ok(text)
    }

    /// What the template makes of a chat that is not reshaped for it, as in transformers.
    #[doc(hidden)]
    pub fn render_verbatim(&self, chat: &Chat) -> Result<String> {
        let mut text = self
            .run_template(chat, &chat.messages)
            .map_err(Failure::into_error)?;
        text.retain(guard::typed());
        Ok(text)
    }

    /// The text of these tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut stream = self.stream(&[]);
        let text: String = ids.iter().map(|&id| stream.push(id)).collect();
        text + &stream.finish()
    }

    /// Starts decoding the tokens that follow `prompt`.
    #[doc(hidden)]
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        let no_text_yet = prompt.iter().all(|&id| self.is_special(id));
        TextStream::new(self.clone(), self.0.vocabulary.leading_space && no_text_yet)
    }

    /// What a token stands for, which may be part of a character. A special token gives its name,
    /// and an id beyond the vocabulary gives nothing.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.vocabulary.bytes(id)
    }

    /// Whether decoding leaves this token out.
    pub fn is_special(&self, id: u32) -> bool {
        self.0.vocabulary.is_special(id)
    }

    /// The id of a token, as the vocabulary spells it.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.0.pipeline.token_to_id(token)
    }

    /// One more than the highest id. A model may pad its own vocabulary beyond this.
    #[expect(
        clippy::len_without_is_empty,
        reason = "an empty vocabulary is refused"
    )]
    pub fn len(&self) -> usize {
        self.0.vocabulary.len()
    }

    /// The tokens that end an answer, as far as the tokenizer knows. The model may name more.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.settings.stop_tokens
    }

    /// The chat template, in Jinja.
    pub fn template_source(&self) -> Option<&str> {
        self.0.settings.templates.default.as_deref()
    }

    fn render_protected(&self, chat: &Chat) -> Result<String> {
        chat.check_size()?;
        let mut messages = reshape::fit(&chat.messages, |some| self.run_template(chat, some))?;
        if !chat.continue_final_message {
            return self
                .run_template(chat, &messages)
                .map_err(Failure::into_error);
        }
        if let Some(last) = messages.to_mut().last_mut() {
            last.content += END_OF_PROMPT;
        }
        let text = self
            .run_template(chat, &messages)
            .map_err(Failure::into_error)?;
        let end = text.rfind(END_OF_PROMPT.trim_end()).ok_or_else(|| {
            Error::Input("the model's chat template leaves out the message to continue".into())
        })?;
        Ok(match text[end..].starts_with(END_OF_PROMPT) {
            true => text[..end].into(),
            false => text[..end].trim_end().into(),
        })
    }

    /// Renders these messages in place of the chat's own.
    fn run_template(&self, chat: &Chat, messages: &[Message]) -> Result<String, Failure> {
        let template = self.0.template.as_ref().ok_or_else(|| {
            let problem = "this model has no chat template: give it a raw prompt";
            Failure::Other(Error::Unsupported(problem.into()))
        })?;
        template.render(&self.variables(chat, messages).map_err(Failure::Other)?)
    }

    fn variables(&self, chat: &Chat, messages: &[Message]) -> Result<Map<String, Value>> {
        let Shared {
            guard, settings, ..
        } = &*self.0;
        let messages = messages.iter().map(|message| {
            // The model wrote the tags in its own turns, and templates look for them there.
            let power = if message.role == "assistant" {
                Power::Frame
            } else {
                Power::Tag
            };
            guard.protect(&message.to_json(), power)
        });
        let tools = chat
            .tools
            .iter()
            .map(|tool| guard.protect(tool, Power::Tag));

        let mut variables = settings.named_tokens.clone();
        let begins_turn = !chat.continue_final_message;
        variables.insert("add_generation_prompt".into(), begins_turn.into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("tools".into(), Value::Null);
        for (name, value) in &chat.variables {
            variables.insert(name.clone(), guard.protect(value, Power::Tag)?);
        }
        variables.insert("messages".into(), messages.collect::<Result<_>>()?);
        if !chat.tools.is_empty() {
            variables.insert("tools".into(), tools.collect::<Result<_>>()?);
        }
        Ok(variables)
    }

    /// The pipeline's own steps, with the guard's breaks taken out once control tokens are found.
    fn encode_protected(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let pipeline = &self.0.pipeline;
        let mut pieces = pipeline
            .get_added_vocabulary()
            .extract_and_normalize(pipeline.get_normalizer(), text);
        pieces.normalize(|piece| {
            if piece.get().contains(guard::BREAK) {
                piece.filter(guard::typed());
            }
            Ok(())
        })?;
        if let Some(splitter) = pipeline.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        let mut ids = Vec::new();
        for (word, _, control) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::None)
        {
            match control {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => self.encode_word(word, &mut ids)?,
            }
        }
        Ok(ids)
    }

    /// Some vocabularies can reach a special token from its letters. Those are then kept apart.
    fn encode_word(&self, word: &str, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        let model = self.0.pipeline.get_model();
        for token in model.tokenize(word)? {
            if self.is_special(token.id) && word.contains(&token.value) {
                for letter in token.value.chars() {
                    ids.extend(
                        model
                            .tokenize(&letter.to_string())?
                            .iter()
                            .map(|token| token.id),
                    );
                }
            } else {
                ids.push(token.id);
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Tokenizer")
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

fn cannot_encode(problem: tokenizers::Error) -> Error {
    Error::Input(format!("the text cannot be tokenised: {problem}"))
}
