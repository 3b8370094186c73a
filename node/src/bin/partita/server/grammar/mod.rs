//! Holding an answer to a JSON schema or to its tools while it is sampled, with llguidance.

mod answer;
mod gemma;
mod lark;
mod schema;
mod strings;
mod tagged;
#[cfg(test)]
mod tests;
mod values;

use std::{sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use partita::Constraint;

pub(super) use self::schema::Schema;
use crate::styles::{Style, Turn};

/// Where a call's arguments come before its name, every tool is a candidate at once.
const MAX_ITEMS_IN_ROW: usize = 20_000;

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
///
/// A control token that belongs to the style is plain text to a grammar, as it is to the parser.
/// So the model may write a tag as its token or spell it out.
pub(super) struct Grammars {
    factory: ParserFactory,
    /// Those control tokens. The answer to a raw prompt would lose them.
    tags: Vec<u32>,
}

impl Grammars {
    pub(super) fn new(
        vocabulary: usize,
        stop_tokens: &[u32],
        style: &Style,
    ) -> Result<Self, String> {
        let (size, tokenizer) = (vocabulary as u32, &style.tokenizer);
        let stops: Vec<_> = (stop_tokens.iter().copied().filter(|&id| id < size)).collect();
        let first_stop = *stops
            .first()
            .ok_or("this model has no token that ends an answer")?;
        let is_tag = |&id: &u32| tokenizer.is_special(id) && style.uses_token(id);
        let tags: Vec<_> = (0..size)
            .filter(is_tag)
            .filter(|id| !stops.contains(id))
            .collect();
        let marker = [TokTrie::SPECIAL_TOKEN_MARKER];
        let spelling = |id| match tokenizer.token_bytes(id) {
            bytes if stops.contains(&id) || (tokenizer.is_special(id) && !tags.contains(&id)) => {
                [&marker, bytes].concat()
            }
            bytes if bytes.starts_with(&marker) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..size).map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, first_stop), &words).with_eos_tokens(&stops);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| cause.to_string())?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = MAX_ITEMS_IN_ROW;
        Ok(Self { factory, tags })
    }

    /// `turn` is `None` for a raw prompt, whose answer has no style.
    pub(super) fn compile(
        &self,
        demands: &Demands,
        turn: Option<&Turn>,
    ) -> Result<Grammar, String> {
        let attempt = |loose| {
            let banned = turn.map_or(self.tags.clone(), |_| Vec::new());
            self.start(answer::grammar(demands, turn, loose)?, banned)
        };
        let may_loosen = demands.tools.iter().any(|(_, schema)| !schema.strict);
        let compile = || match attempt(false) {
            Err(_) if may_loosen => attempt(true),
            grammar => grammar,
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new()
                .name("grammar".into())
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, compile)
                .map_err(|cause| format!("no thread can be started for it: {cause}"))?;
            let panicked = |_| Err("llguidance fails on it".into());
            compiler.join().unwrap_or_else(panicked)
        })
    }

    fn start(&self, lark: String, banned: Vec<u32>) -> Result<Grammar, String> {
        let grammar = TopLevelGrammar::from_lark(lark);
        let mut matcher = Matcher::new(self.factory.create_parser(grammar));
        // The first mask is the dearest, and here it holds up nobody else's step.
        match matcher.compute_mask_or_eos() {
            Ok(_) => Ok(Grammar { matcher, banned }),
            Err(cause) => Err(without_listing(&cause.to_string())),
        }
    }
}

/// llguidance goes on to list the grammar, which the client did not write.
fn without_listing(error: &str) -> String {
    error.lines().next().unwrap_or_default().into()
}

/// One answer's progress through a grammar.
pub(super) struct Grammar {
    matcher: Matcher,
    banned: Vec<u32>,
}

impl Grammar {
    pub(super) fn for_one_answer(&self) -> Box<dyn Constraint> {
        Box::new(Self {
            matcher: self.matcher.deep_clone(),
            banned: self.banned.clone(),
        })
    }
}

impl Constraint for Grammar {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let allowed = self
            .matcher
            .compute_mask_or_eos()
            .map_err(|cause| failure(&cause))?;
        for (id, logit) in (0..).zip(&mut *logits) {
            if !allowed.is_allowed(id) {
                *logit = f32::NEG_INFINITY;
            }
        }
        for &id in &self.banned {
            logits[id as usize] = f32::NEG_INFINITY;
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.matcher
            .consume_token(token)
            .map_err(|cause| failure(&cause))
    }
}

fn failure(cause: &impl ToString) -> String {
    format!(
        "the schema cannot be followed further: {}",
        without_listing(&cause.to_string())
    )
}
