//! Holding an answer to a JSON schema or to its tools while it is sampled, with llguidance.

use std::sync::Arc;

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use partita::{Constraint, ModelInfo, Tokenizer};
use serde_json::{Map, Value, json};

use super::styles::{Shape, Style, Thinking};

/// Unbounded white space lets a weak model fill the context with it.
const WHITE_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

pub(super) struct Schema {
    pub json: Map<String, Value>,
    /// Whether a keyword that cannot be enforced is an error.
    pub strict: bool,
}

impl Schema {
    fn lark(&self) -> String {
        let mut json = self.json.clone();
        let options = json!({"whitespace_pattern": WHITE_SPACE, "lenient": !self.strict});
        json.insert("x-guidance".into(), options);
        format!("%json {}", Value::Object(json))
    }
}

/// What a request allows its answer to be.
pub(super) struct Demands {
    pub format: Option<Schema>,
    /// By name. The names have been checked, so they can be written into a grammar.
    pub tools: Vec<(String, Schema)>,
    pub must_call: bool,
    pub parallel: bool,
}

impl Demands {
    /// A model that may call any tool or none is left to itself, unless more is asked of it.
    pub(super) fn need_grammar(&self) -> bool {
        let exacting = self
            .tools
            .iter()
            .any(|(_, schema)| schema.strict || !self.parallel);
        self.format.is_some() || self.must_call || exacting
    }
}

/// A vocabulary, made ready for grammars.
pub(super) struct Grammars {
    factory: ParserFactory,
    tokenizer: Tokenizer,
    style: &'static dyn Style,
}

impl Grammars {
    pub(super) fn new(
        model: &ModelInfo,
        tokenizer: &Tokenizer,
        style: &'static dyn Style,
    ) -> Result<Self, String> {
        let size = model.vocabulary as u32;
        let stops: Vec<_> = model
            .stop_tokens
            .iter()
            .copied()
            .filter(|&id| id < size)
            .collect();
        let first_stop = *stops
            .first()
            .ok_or("this model has no token that ends an answer")?;
        let tags: Vec<_> = style
            .tags()
            .iter()
            .filter_map(|tag| tokenizer.token_id(tag))
            .collect();
        let marker = [TokTrie::SPECIAL_TOKEN_MARKER];
        let spelling = |id| match tokenizer.token_bytes(id) {
            bytes if tokenizer.is_special(id) || tags.contains(&id) || stops.contains(&id) => {
                [&marker, bytes].concat()
            }
            bytes if bytes.starts_with(&marker) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..size).map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, first_stop), &words).with_eos_tokens(&stops);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| cause.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self {
            factory,
            tokenizer: tokenizer.clone(),
            style,
        })
    }

    /// `thinking` is `None` for a raw prompt, whose answer has no style.
    pub(super) fn compile(
        &self,
        demands: &Demands,
        thinking: Option<Thinking>,
    ) -> Result<Grammar, String> {
        let grammar = TopLevelGrammar::from_lark(self.lark(demands, thinking));
        let mut matcher = Matcher::new(self.factory.create_parser(grammar));
        // The first mask is the dearest, and here it holds up nobody else's step.
        match matcher.compute_mask_or_eos() {
            Ok(_) => Ok(Grammar(matcher)),
            Err(cause) => Err(without_listing(&cause.to_string())),
        }
    }

    fn lark(&self, demands: &Demands, thinking: Option<Thinking>) -> String {
        let start = thinking.map_or("start: answer".into(), |thinking| {
            self.style.grammar(&Shape {
                may_answer: !demands.must_call,
                tools: demands
                    .tools
                    .iter()
                    .map(|(name, _)| name.as_str())
                    .collect(),
                parallel: demands.parallel,
                thinking,
                token_id: &|tag| self.tokenizer.token_id(tag),
            })
        });
        let answer = demands.format.as_ref().map_or("PROSE".into(), Schema::lark);
        let mut rules = vec![
            start,
            format!("answer: {answer}"),
            "TEXT: /(?s:.+)/".into(),
            // A call that is spelt out in letters would get round its schema.
            "PROSE: TEXT & ~/(?s:.*)<\\|?tool_call(?s:.*)/".into(),
        ];
        let mut calls = Vec::new();
        for (index, (name, schema)) in demands.tools.iter().enumerate() {
            rules.push(format!("arguments_{index}: {}", schema.lark()));
            let opening = json!(format!(r#"{{"name": "{name}", "arguments": "#));
            calls.push(format!(r#"{opening} arguments_{index} "}}""#));
        }
        rules.extend((!calls.is_empty()).then(|| format!("call: {}", calls.join(" | "))));
        rules.join("\n")
    }
}

/// llguidance goes on to list the grammar, which the client did not write.
fn without_listing(error: &str) -> String {
    error.lines().next().unwrap_or_default().into()
}

/// One answer's progress through a grammar.
pub(super) struct Grammar(Matcher);

impl Grammar {
    pub(super) fn for_one_answer(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.deep_clone()))
    }
}

impl Constraint for Grammar {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let allowed = self
            .0
            .compute_mask_or_eos()
            .map_err(|cause| failure(&cause))?;
        for (id, logit) in (0..).zip(logits) {
            if !allowed.is_allowed(id) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.consume_token(token).map_err(|cause| failure(&cause))
    }
}

fn failure(cause: &impl ToString) -> String {
    format!(
        "the schema cannot be followed further: {}",
        without_listing(&cause.to_string())
    )
}
