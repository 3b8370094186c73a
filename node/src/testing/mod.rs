//! A tiny model and scripted faults, for testing a service without a download or a cluster.
//!
//! ```
//! use partita::{Request, testing};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> partita::Result<()> {
//! let coordinator = testing::tiny_model().ranks(3).lose_rank(2, 5).start().await?;
//! let mut request = Request::new("Once upon a time").max_tokens(12);
//! request.ignore_stop_tokens = true;
//! let answer = coordinator.generate(request).await?.complete().await?;
//! assert_eq!(answer.tokens.len(), 12);
//! assert_eq!(coordinator.status().failovers, 1);
//! # Ok(())
//! # }
//! ```

mod frames;

use std::sync::{Arc, LazyLock};

use partita_engine::{Model, Tokenizer, Workload};
use serde_json::{Map, json};

#[doc(hidden)]
pub use self::frames::read_frame;
use crate::{
    Builder,
    api::{Loaded, Source},
    coordinator::Fault,
    speculation::Scripted,
};

/// They follow the 256 bytes in the vocabulary.
const CONTROL_TOKENS: [&str; 2] = ["<|end|>", "<|start|>"];
const STOP_TOKEN: u32 = 256;

const TEMPLATE: &str = "{% for message in messages %}\
    <|start|>{{ message.role }}: {{ message.content }}<|end|>\
    {% endfor %}<|start|>assistant: ";

/// A builder for a mixture of experts named `tiny`, which lives in memory and starts at once.
///
/// Its tokens are bytes, it has a chat template, and its context is 4,096 tokens. Its weights are
/// made up, so it talks nonsense, but always the same nonsense. Everything else is the real thing.
pub fn tiny_model() -> Builder {
    static TINY: LazyLock<Loaded> = LazyLock::new(|| {
        let model = Model::tiny(256 + CONTROL_TOKENS.len(), STOP_TOKEN);
        let workload = Workload::of_model(Arc::new(model.expect("its shapes are constants")));
        Loaded {
            name: "tiny".into(),
            workload,
            tokenizer: byte_tokenizer(),
            files: None,
        }
    });
    Builder {
        source: Some(Source::InMemory(TINY.clone())),
        ..Builder::default()
    }
}

fn byte_tokenizer() -> crate::Result<Tokenizer> {
    let bytes: Map<_, _> = (0..256)
        .map(|byte| (format!("<0x{byte:02X}>"), byte.into()))
        .collect();
    let control = |(id, content)| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let description = json!({
        "added_tokens": (STOP_TOKEN..).zip(CONTROL_TOKENS).map(control).collect::<Vec<_>>(),
        "model": {"type": "BPE", "vocab": bytes, "merges": [], "byte_fallback": true},
        "decoder": {"type": "ByteFallback"},
    });
    Ok(Tokenizer::from_json(
        &description.to_string(),
        Some(TEMPLATE),
    )?)
}

impl Builder {
    /// Cuts off the rank with this index, from 0, once all requests together have generated
    /// `after_tokens` tokens. It comes back as any lost rank does, unless it is the coordinator's
    /// own. Call this again for more faults.
    pub fn lose_rank(mut self, rank: usize, after_tokens: u64) -> Self {
        self.faults.push(Fault { rank, after_tokens });
        self
    }

    /// Takes all drafts from `script`, which is given a sequence's tokens and guesses the next ones.
    /// As many as there is room for are checked, whether or not that pays.
    pub fn scripted_drafts(
        mut self,
        script: impl Fn(&[u32]) -> Vec<u32> + Send + Sync + 'static,
    ) -> Self {
        self.scripted_drafts = Some(Scripted(Arc::new(script)));
        self
    }
}
