//! Holding an answer to a JSON schema or to its tools while it is sampled, with llguidance.

mod schema;
#[cfg(test)]
mod tests;

use std::{sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use partita::{Constraint, Tokenizer};
use serde_json::{Value, json};

pub(super) use self::schema::Schema;
use self::schema::{Budget, Normal};
use super::styles::{Shape, Style, Thinking};

/// Unbounded white space lets a weak model fill the context with it.
const WHITE_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

/// llguidance recurses once for each level of a schema, with up to 10 kB of stack when unoptimised.
/// Only the pages that it touches cost memory.
const STACK_BYTES: usize = schema::MAX_LEVELS * (32 << 10);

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
        vocabulary: usize,
        stop_tokens: &[u32],
        tokenizer: &Tokenizer,
        style: &'static dyn Style,
    ) -> Result<Self, String> {
        let size = vocabulary as u32;
        let stops: Vec<_> = stop_tokens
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
        thread::scope(|scope| {
            let compiler = thread::Builder::new()
                .name("grammar".into())
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || self.start(self.lark(demands, thinking)?))
                .map_err(|cause| format!("no thread can be started for it: {cause}"))?;
            let panicked = |_| Err("llguidance fails on it".into());
            compiler.join().unwrap_or_else(panicked)
        })
    }

    fn start(&self, lark: String) -> Result<Grammar, String> {
        let grammar = TopLevelGrammar::from_lark(lark);
        let mut matcher = Matcher::new(self.factory.create_parser(grammar));
        // The first mask is the dearest, and here it holds up nobody else's step.
        match matcher.compute_mask_or_eos() {
            Ok(_) => Ok(Grammar(matcher)),
            Err(cause) => Err(without_listing(&cause.to_string())),
        }
    }

    fn lark(&self, demands: &Demands, thinking: Option<Thinking>) -> Result<String, String> {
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
        let budget = &mut Budget::default();
        let answer = match &demands.format {
            Some(format) => json_rule(format, budget)?,
            None => "PROSE".into(),
        };
        let mut rules = vec![
            start,
            format!("answer: {answer}"),
            "TEXT: /(?s:.+)/".into(),
            // A call that is spelt out in letters would get round its schema.
            "PROSE: TEXT & ~/(?s:.*)<\\|?tool_call(?s:.*)/".into(),
        ];
        let mut calls = Vec::new();
        for (index, (name, schema)) in demands.tools.iter().enumerate() {
            rules.push(format!("arguments_{index}: {}", json_rule(schema, budget)?));
            let opening = json!(format!(r#"{{"name": "{name}", "arguments": "#));
            calls.push(format!(r#"{opening} arguments_{index} "}}""#));
        }
        rules.extend((!calls.is_empty()).then(|| format!("call: {}", calls.join(" | "))));
        Ok(rules.join("\n"))
    }
}

fn json_rule(schema: &Schema, budget: &mut Budget) -> Result<String, String> {
    let normal = Normal::new(schema, budget)?;
    let mut json = normal.document(&normal.root);
    let options = json!({"whitespace_pattern": WHITE_SPACE, "lenient": !normal.strict});
    json.insert("x-guidance".into(), options);
    Ok(format!("%json {}", Value::Object(json)))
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
