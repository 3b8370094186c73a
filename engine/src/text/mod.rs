//! Text to tokens and back.

mod chat;
mod folder;
mod gguf;
mod guard;
mod reshape;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;

pub use chat::{Chat, Message};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
