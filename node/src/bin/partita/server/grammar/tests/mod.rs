mod calls;
mod limits;
mod required;
mod schemas;
mod spellings;

use serde_json::{Map, Value, json};

use super::*;
use crate::styles::tests::support::{STOP, style, tokenizer};

fn schema(json: Value, strict: bool) -> Schema {
    let Value::Object(json) = json else {
        panic!("{json} is no object");
    };
    Schema { json, strict }
}

fn for_format(json: Value, strict: bool) -> Result<Grammar, String> {
    let style = style("");
    let demands = Demands {
        format: Some(schema(json, strict)),
        tools: Vec::new(),
        must_call: false,
        preamble: false,
        parallel: true,
    };
    Grammars::new(style.tokenizer.len(), &[STOP], &style)?.compile(&demands, None)
}

impl Grammar {
    /// Whether these tokens are a whole answer.
    fn allows_tokens(&self, tokens: &[u32]) -> bool {
        let mut matcher = self.matcher.deep_clone();
        let allowed =
            |matcher: &mut Matcher, id| matcher.compute_mask_or_eos().unwrap().is_allowed(id);
        let next = |&id: &u32| allowed(&mut matcher, id) && matcher.consume_token(id).is_ok();
        tokens.iter().all(next) && allowed(&mut matcher, STOP)
    }

    fn allows(&self, text: &str) -> bool {
        self.allows_tokens(&text.bytes().map(u32::from).collect::<Vec<_>>())
    }
}
