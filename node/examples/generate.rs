//! Streams an answer from three simulated ranks.
//!
//! `cargo run --release --example generate [MODEL]`

use std::io::Write;

use futures::StreamExt;
use partita::{Chat, Coordinator, DEFAULT_MODEL, Message, Request, Sampling};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or(DEFAULT_MODEL.into());
    let coordinator = Coordinator::builder().model(model).ranks(3).start().await?;

    let chat = Chat::new([Message::user("Why is the sky blue?")]);
    let request = Request::new(chat)
        .max_tokens(100)
        .sampling(Sampling::greedy());
    let mut answer = coordinator.generate(request).await?;
    while let Some(delta) = answer.next().await {
        print!("{}", delta?.text);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
