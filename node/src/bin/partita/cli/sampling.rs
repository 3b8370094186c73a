//! The flags that shape an answer.

use clap::Args;
use partita::{Coordinator, Prompt, Request};

const DEFAULT_TEMPERATURE: f32 = 0.7;

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub(super) struct SamplingFlags {
    /// The most tokens in an answer [default: until the model stops or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the model's own, or 0.7]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep only this many of the likeliest tokens; 0 keeps all [default: the model's own, or 0]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep only the likeliest tokens that together have this probability
    /// [default: the model's own, or 1]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less likely than this fraction of the likeliest [default: the model's own, or 0]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, makes tokens that have occurred less likely [default: the model's own, or 1]
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// The same seed gives the same answer
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl SamplingFlags {
    pub(super) fn request(&self, coordinator: &Coordinator, prompt: impl Into<Prompt>) -> Request {
        let mut request = Request::new(prompt);
        request.max_tokens = self.max_tokens;
        request.stop.clone_from(&self.stop);
        request.sampling.temperature = DEFAULT_TEMPERATURE;
        let recommended = coordinator.model().map(|model| model.sampling);
        let mut sampling = recommended.unwrap_or_default().or(request.sampling);
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty =
            (self.repetition_penalty).unwrap_or(sampling.repetition_penalty);
        sampling.seed = self.seed;
        request.sampling = sampling;
        request
    }
}
