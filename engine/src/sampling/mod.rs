//! Choosing the next token.

mod draw;
mod lanes;
mod logits;
mod options;
mod sampler;
#[cfg(test)]
mod tests;

pub(crate) use logits::soft_cap;
pub use logits::{argmax, log_sum_exp, top_tokens};
pub use options::Sampling;
pub use sampler::Sampler;
