//! `partita bench`: prefill and decode apart, each from an empty context, as llama-bench has them.

use std::{num::NonZero, time::Instant};

use clap::Args;
use futures::future::try_join_all;
use miette::{IntoDiagnostic, Result, ensure};
use partita::{Coordinator, Request, Sampling, Speculate};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde_json::json;

use super::{
    explain::Explain,
    load::{Load, with_coordinator},
    output,
};

#[derive(Args)]
pub(super) struct Bench {
    /// Tokens in each prompt; 0 skips prefill
    #[arg(long, value_name = "N", default_value_t = 512)]
    prompt_tokens: usize,
    /// Tokens to decode in each sequence; 0 skips decode
    #[arg(long, value_name = "N", default_value_t = 64)]
    new_tokens: usize,
    /// Decode after a prompt of this length instead of from an empty context
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Sequences at once; speeds are summed over them
    #[arg(long, value_name = "N", default_value = "1")]
    sequences: NonZero<usize>,
    /// Timed runs, of which the median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    repeat: NonZero<usize>,
    /// Make up the weights, so that only the model's config.json is needed
    #[arg(long)]
    random_weights: bool,
    /// With --random-weights, use some experts more than others, as a real model does
    #[arg(long, requires = "random_weights")]
    skewed_routing: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    explain: Explain,
    #[command(flatten)]
    load: Load,
}

/// Enough to touch every kernel, and for a GPU to compile them.
const WARM_UP_TOKENS: usize = 8;
const WARM_UP_PROMPT: usize = 2048;

impl Bench {
    pub(super) async fn execute(self) -> Result<()> {
        self.explain.check()?;
        let builder = self.load.builder()?.max_sequences(self.sequences.get());
        // Its tokens are random, so there is nothing to guess.
        let builder = builder.speculate(Speculate::Off);
        let builder = if self.skewed_routing {
            builder.skewed_random_weights()
        } else if self.random_weights {
            builder.random_weights()
        } else {
            builder
        };
        with_coordinator(builder, async |coordinator| self.measure(coordinator).await).await
    }

    async fn measure(&self, coordinator: &Coordinator) -> Result<()> {
        let context = coordinator.model().into_diagnostic()?.context;
        let longest = self
            .prompt_tokens
            .max(self.depth.saturating_add(self.new_tokens));
        ensure!(
            longest <= context,
            "{longest} tokens do not fit in the context of {context}"
        );
        let mut runner = Runner {
            coordinator,
            context,
            bench: self,
            rng: ChaCha8Rng::seed_from_u64(0),
        };
        if self.new_tokens > 0 {
            runner
                .decode(0, self.new_tokens.min(WARM_UP_TOKENS))
                .await
                .into_diagnostic()?;
        }
        if self.prompt_tokens > 0 {
            runner
                .prefill(self.prompt_tokens.min(WARM_UP_PROMPT))
                .await
                .into_diagnostic()?;
        }
        self.explain.begin(coordinator).await?;
        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        while self.prompt_tokens > 0 && prefill.len() < self.repeat.get() {
            prefill.push(runner.prefill(self.prompt_tokens).await.into_diagnostic()?);
        }
        while self.new_tokens > 0 && decode.len() < self.repeat.get() {
            decode.push(
                runner
                    .decode(self.depth, self.new_tokens)
                    .await
                    .into_diagnostic()?,
            );
        }
        let object = json!({
            "prefill_tokens_per_second": median(&prefill),
            "decode_tokens_per_second": median(&decode),
            "prefill_runs": prefill,
            "decode_runs": decode,
            "ranks": output::ranks(coordinator),
        });
        for (name, runs) in [("prefill", prefill), ("decode", decode)] {
            if !self.json && !runs.is_empty() {
                output::line(&format!(
                    "{name:8}{:10.1} tokens/s   runs: {runs:.1?}",
                    median(&runs)
                ))?;
            }
        }
        self.explain
            .finish(coordinator, self.json.then_some(object))
            .await
    }
}

struct Runner<'a> {
    coordinator: &'a Coordinator,
    context: usize,
    bench: &'a Bench,
    rng: ChaCha8Rng,
}

impl Runner<'_> {
    async fn prefill(&mut self, tokens: usize) -> partita::Result<f64> {
        // The answer's one token needs a place too.
        let tokens = tokens.min(self.context - 1);
        let start = Instant::now();
        self.run(tokens, 1).await?;
        Ok((self.bench.sequences.get() * tokens) as f64 / start.elapsed().as_secs_f64())
    }

    async fn decode(&mut self, depth: usize, tokens: usize) -> partita::Result<f64> {
        let start = Instant::now();
        let finishes = self
            .run(depth.max(1), tokens + usize::from(depth > 0))
            .await?;
        let generated: usize = finishes.iter().map(|finish| finish.generated_tokens).sum();
        if depth == 0 {
            return Ok(generated as f64 / start.elapsed().as_secs_f64());
        }
        let slowest = finishes
            .iter()
            .map(|finish| finish.decode_time)
            .max()
            .unwrap_or_default();
        Ok((generated - finishes.len()) as f64 / slowest.as_secs_f64())
    }

    async fn run(&mut self, prompt: usize, tokens: usize) -> partita::Result<Vec<partita::Finish>> {
        let vocabulary = self.coordinator.model()?.vocabulary as u32;
        let mut answers = Vec::new();
        for _ in 0..self.bench.sequences.get() {
            let ids: Vec<u32> = (0..prompt)
                .map(|_| self.rng.random_range(0..vocabulary))
                .collect();
            let mut request = Request::new(ids)
                .max_tokens(tokens)
                .sampling(Sampling::greedy());
            request.constraint = Some(Box::new(RandomIds(ChaCha8Rng::from_rng(&mut self.rng))));
            (request.ignore_stop_tokens, request.share_prefix) = (true, false);
            answers.push(request);
        }
        let finish = async |request| {
            Ok(self
                .coordinator
                .generate(request)
                .await?
                .complete()
                .await?
                .finish)
        };
        try_join_all(answers.into_iter().map(finish)).await
    }
}

/// Makes each token a random one. A model left to itself may repeat one token, whose experts
/// would then stay in the processor's cache and flatter the result.
struct RandomIds(ChaCha8Rng);

impl partita::Constraint for RandomIds {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        logits[self.0.random_range(0..logits.len())] = f32::MAX;
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }
}

fn median(runs: &[f64]) -> f64 {
    let mut sorted = runs.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted.len() {
        0 => 0.0,
        count => (sorted[(count - 1) / 2] + sorted[count / 2]) / 2.0,
    }
}
