//! Holding an answer to a JSON schema or to its tools while it is sampled, with llguidance.

mod answer;
mod lark;
mod literals;
mod notation;
mod preamble;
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

use self::{
    answer::Attempt,
    preamble::{Preamble, Progress},
};
pub(super) use self::{preamble::MIN_ANSWER_TOKENS, schema::Schema};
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
    /// Whether a model that must call may write a little text too.
    pub preamble: bool,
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
    stops: Vec<u32>,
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
        Ok(Self {
            factory,
            tags,
            stops,
        })
    }

    /// `turn` is `None` for a raw prompt, whose answer has no style.
    pub(super) fn compile(
        &self,
        demands: &Demands,
        turn: Option<&Turn>,
    ) -> Result<Grammar, String> {
        let matcher = thread::scope(|scope| {
            let compiler = thread::Builder::new()
                .name("grammar".into())
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || self.matcher(demands, turn))
                .map_err(|cause| format!("no thread can be started for it: {cause}"))?;
            let panicked = |_| Err("llguidance fails on it".into());
            compiler.join().unwrap_or_else(panicked)
        })?;
        let talks = demands.must_call && demands.preamble && demands.format.is_none();
        let tokens = self.factory.tok_env().tok_trie();
        Ok(Grammar {
            matcher,
            banned: turn.map_or(self.tags.clone(), |_| Vec::new()),
            preamble: (turn.filter(|_| talks)).map(|turn| Preamble::new(turn, tokens, &self.stops)),
        })
    }

    /// Takes the first attempt that compiles.
    fn matcher(&self, demands: &Demands, turn: Option<&Turn>) -> Result<Matcher, String> {
        let attempt = |attempt| self.start(answer::grammar(demands, turn, attempt)?);
        let mut matcher = attempt(Attempt::Full);
        if matcher.is_err() && !demands.tools.is_empty() {
            matcher = attempt(Attempt::Ordered);
        }
        if matcher.is_err() && demands.tools.iter().any(|(_, schema)| !schema.strict) {
            matcher = attempt(Attempt::Loose);
        }
        let matcher = matcher?;
        if let Some(unions) = answer::exclusive_unions(demands)? {
            self.start(unions)?;
        }
        Ok(matcher)
    }

    fn start(&self, lark: String) -> Result<Matcher, String> {
        let grammar = TopLevelGrammar::from_lark(lark);
        let mut matcher = Matcher::new(self.factory.create_parser(grammar));
        // The first mask is the dearest, and here it holds up nobody else's step.
        match matcher.compute_mask_or_eos() {
            Ok(_) => Ok(matcher),
            Err(cause) => Err(without_listing(&cause.to_string())),
        }
    }
}

/// llguidance goes on to list the grammar, which the client did not write.
fn without_listing(error: &str) -> String {
    error.lines().next().unwrap_or_default().into()
}

/// A compiled grammar, at its start.
pub(super) struct Grammar {
    matcher: Matcher,
    banned: Vec<u32>,
    preamble: Option<Preamble>,
}

impl Grammar {
    pub(super) fn for_one_answer(&self) -> Box<dyn Constraint> {
        Box::new(Answer {
            matcher: self.matcher.deep_clone(),
            banned: self.banned.clone(),
            preamble: self.preamble.as_ref().map(Preamble::follow),
        })
    }
}

/// One answer's progress through a grammar.
struct Answer {
    matcher: Matcher,
    banned: Vec<u32>,
    preamble: Option<Progress>,
}

impl Constraint for Answer {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let allowed = self
            .matcher
            .compute_mask_or_eos()
            .map_err(|cause| failure(&cause))?;
        if let Some(preamble) = &mut self.preamble
            && let Some(forced) = preamble.forced(logits, &allowed)
        {
            logits.fill(f32::NEG_INFINITY);
            logits[forced as usize] = 0.0;
            return Ok(());
        }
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
        if let Some(preamble) = &mut self.preamble {
            preamble.accept(token);
        }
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
