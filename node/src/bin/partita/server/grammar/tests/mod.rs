mod limits;
mod schemas;

use serde_json::Map;

use super::*;

const STOP: u32 = 256;

/// A token for each byte, one that stops, and these control tokens.
fn tokenizer(control: &[&str], template: &str) -> Tokenizer {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let vocabulary: Map<_, _> = bytes.zip((0..).map(Value::from)).collect();
    let added = (STOP..).zip(["<|stop|>"].iter().chain(control));
    let added = added.map(|(id, content)| {
        json!({"id": id, "content": content, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let json = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": vocabulary},
    });
    Tokenizer::from_json(&json.to_string(), Some(template)).unwrap()
}

fn schema(json: Value, strict: bool) -> Schema {
    let Value::Object(json) = json else {
        panic!("{json} is no object");
    };
    Schema { json, strict }
}

fn for_format(json: Value, strict: bool) -> Result<Grammar, String> {
    let tokenizer = tokenizer(&[], "");
    let style = crate::server::styles::of("");
    let demands = Demands {
        format: Some(schema(json, strict)),
        tools: Vec::new(),
        must_call: false,
        parallel: true,
    };
    Grammars::new(tokenizer.len(), &[STOP], &tokenizer, style)?.compile(&demands, None)
}

impl Grammar {
    /// Whether these tokens are a whole answer.
    fn allows_tokens(&self, tokens: &[u32]) -> bool {
        let mut matcher = self.0.deep_clone();
        let allowed =
            |matcher: &mut Matcher, id| matcher.compute_mask_or_eos().unwrap().is_allowed(id);
        let next = |&id: &u32| allowed(&mut matcher, id) && matcher.consume_token(id).is_ok();
        tokens.iter().all(next) && allowed(&mut matcher, STOP)
    }

    fn allows(&self, text: &str) -> bool {
        self.allows_tokens(&text.bytes().map(u32::from).collect::<Vec<_>>())
    }
}
