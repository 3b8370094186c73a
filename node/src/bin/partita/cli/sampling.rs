//! The flags that shape an answer.

use clap::Args;
use partita::{Prompt, Request};

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub(super) struct SamplingFlags {
    /// The most tokens in an answer [default: until the model stops or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token
    #[arg(
        long,
        value_name = "X",
        default_value_t = 0.7,
        allow_negative_numbers = true
    )]
    temperature: f32,
    /// Keep only this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N", default_value_t = 0)]
    top_k: usize,
    /// Keep only the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    /// Drop tokens less likely than this fraction of the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    min_p: f32,
    /// The same seed gives the same answer
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl SamplingFlags {
    pub(super) fn request(&self, prompt: impl Into<Prompt>) -> Request {
        let mut request = Request::new(prompt);
        request.max_tokens = self.max_tokens;
        request.stop.clone_from(&self.stop);
        request.sampling.temperature = self.temperature;
        request.sampling.top_k = self.top_k;
        request.sampling.top_p = self.top_p;
        request.sampling.min_p = self.min_p;
        request.sampling.seed = self.seed;
        request
    }
}
