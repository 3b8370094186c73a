//! Drafts of every kind, under every split, against the same model without any.

use std::path::Path;

use partita::{
    Builder, Completion, Constraint, Coordinator, DeviceChoice, Request, Sampling, Speculate,
    Split, testing::tiny_model,
};
use partita_engine::{
    Batch, CpuOptions, Device, DraftDecoder, DraftModel, Model, Placer, Rows, Span, argmax,
};

use crate::{reference::*, sparse, tiny::has_adapter};

const PROMPT: [u32; 20] = [
    5, 9, 3, 7, 5, 9, 3, 8, 20, 31, 5, 9, 3, 7, 44, 60, 5, 9, 3, 7,
];
const TOKENS: usize = 48;

/// Each with its number of ranks.
const SPLITS: [(Split, usize); 4] = [
    (Split::Experts, 1),
    (Split::Layers, 2),
    (Split::Experts, 2),
    (Split::Tensor, 2),
];

fn on_cpu(model: &Path, (split, ranks): (Split, usize)) -> Builder {
    let builder = Coordinator::builder().model(model.to_str().unwrap());
    builder.device(DeviceChoice::Cpu).split(split).ranks(ranks)
}

fn request(sampling: Sampling) -> Request {
    let mut request = Request::new(PROMPT.to_vec())
        .max_tokens(TOKENS)
        .sampling(sampling);
    (request.logprobs, request.ignore_stop_tokens) = (Some(2), true);
    request
}

async fn ask(coordinator: &Coordinator, request: Request) -> Completion {
    let answer = coordinator.generate(request).await.unwrap();
    answer.complete().await.unwrap()
}

async fn answer(builder: Builder, request: Request) -> Completion {
    ask(&builder.start().await.unwrap(), request).await
}

async fn greedy(builder: Builder) -> Completion {
    answer(builder, request(Sampling::greedy())).await
}

fn ids(answer: &Completion) -> Vec<u32> {
    answer.tokens.iter().map(|token| token.id).collect()
}

/// Guesses the `plain` answer: rightly in its first third, wrongly in the next sixth, and then with
/// every fifth token wrong.
fn with_script(builder: Builder, plain: &Completion) -> Builder {
    let is_wrong = |at: usize| at >= TOKENS / 3 && (at < TOKENS / 2 || at.is_multiple_of(5));
    let guesses = (0..).zip(ids(plain));
    let guesses = Vec::from_iter(guesses.map(|(at, id)| id ^ u32::from(is_wrong(at))));
    builder.scripted_drafts(move |tokens| guesses[tokens.len() - PROMPT.len()..].to_vec())
}

#[track_caller]
fn assert_some_were_accepted_and_some_not(answer: &Completion) {
    let finish = answer.finish;
    assert!(finish.accepted_tokens >= 8, "{finish:?}");
    assert!(
        finish.drafted_tokens >= finish.accepted_tokens + 8,
        "{finish:?}"
    );
}

/// For steps whose rounding differs: the answer is the model's greedy one, up to near ties.
async fn assert_greedy(answer: &Completion, model: &Path) {
    let alone = on_cpu(model, SPLITS[0]).start().await.unwrap();
    let score = alone
        .score([&PROMPT[..], &ids(answer)].concat())
        .await
        .unwrap();
    let found = Vec::from_iter(answer.tokens.iter().map(|it| it.logprob.unwrap()));
    let context = model.display().to_string();
    assert_within_rounding(&found, &score.logprobs[PROMPT.len() - 1..], &context);
    assert!(answer.tokens.iter().all(|it| it.id == it.alternatives[0].0));
}

#[tokio::test]
async fn scripted_drafts_change_no_bit_in_any_family() {
    let mut folders = Vec::from_iter(
        fixture("tiny")
            .read_dir()
            .unwrap()
            .map(|it| it.unwrap().path()),
    );
    folders.sort();
    folders.extend(sparse::CASES.map(|case| fixture("sparse").join(case)));
    for (index, model) in folders.iter().enumerate() {
        let is_recurrent = Model::open(model, &Default::default())
            .unwrap()
            .state_bytes()
            > 0;
        for split in (0..SPLITS.len()).filter(|&it| is_recurrent || it == index % SPLITS.len()) {
            let builder = on_cpu(model, SPLITS[split]).speculate(Speculate::Off);
            let plain = greedy(builder.clone()).await;
            let coordinator = with_script(builder, &plain).start().await.unwrap();
            let drafted = ask(&coordinator, request(Sampling::greedy())).await;
            let context = format!("{} under {:?}", model.display(), SPLITS[split]);
            assert!(drafted.tokens == plain.tokens, "{context}");
            assert_some_were_accepted_and_some_not(&drafted);
            assert_every_rank_computed(&coordinator, &context);
            assert!(plain.finish.drafted_tokens == 0 && coordinator.status().accepted_tokens > 0);
        }
    }
}

#[tokio::test]
async fn a_rank_is_lost_while_drafts_are_checked() {
    for family in ["granitemoe", "qwen3_5_moe", "nemotron_h_moe"] {
        let model = fixture("tiny").join(family);
        for (after, split) in [9, 27, 18].into_iter().zip(&SPLITS[1..]) {
            let builder = on_cpu(&model, *split).speculate(Speculate::Off);
            let builder = with_script(builder.clone(), &greedy(builder).await);
            let coordinator = builder.lose_rank(1, after).start().await.unwrap();
            let drafted = ask(&coordinator, request(Sampling::greedy())).await;
            let status = coordinator.status();
            assert!(status.failovers == 1 && status.ranks[1].exchanges > 0);
            assert!(drafted.tokens.len() == TOKENS && drafted.finish.accepted_tokens > 0);
            assert_greedy(&drafted, &model).await;
        }
    }
}

#[tokio::test]
async fn scripted_drafts_on_the_gpu() {
    for family in ["gpt_oss", "qwen3_5_moe"]
        .into_iter()
        .filter(|_| has_adapter())
    {
        let model = fixture("tiny").join(family);
        let builder = on_cpu(&model, SPLITS[0]).speculate(Speculate::Off);
        let builder = with_script(builder.clone(), &greedy(builder).await);
        let drafted = greedy(builder.device(DeviceChoice::Gpu(None))).await;
        assert_some_were_accepted_and_some_not(&drafted);
        assert_greedy(&drafted, &model).await;
    }
}

/// Allows only these tokens, one set after the other.
struct Allowed(Vec<Vec<u32>>);

impl Constraint for Allowed {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let banned = (0..).zip(logits).filter(|(id, _)| !self.0[0].contains(id));
        banned.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.0.rotate_left(1);
        Ok(())
    }
}

#[tokio::test]
async fn a_seed_gives_the_same_answer_with_penalties_a_constraint_and_a_stop_string() {
    let letters = |text: &str| text.bytes().map(u32::from).collect();
    let request = |stop: &[String]| {
        let mut sampling = Sampling::default();
        (sampling.seed, sampling.temperature, sampling.top_p) = (7, 1.3, 0.9);
        (sampling.frequency_penalty, sampling.repetition_penalty) = (0.4, 1.1);
        let mut request = request(sampling);
        request.constraint = Some(Box::new(Allowed(["bcdfghk", "aeiou"].map(letters).into())));
        request.stop = stop.to_vec();
        request
    };
    let plain = answer(tiny_model().speculate(Speculate::Off), request(&[])).await;
    let drafted = answer(with_script(tiny_model(), &plain), request(&[])).await;
    assert!(drafted.tokens == plain.tokens);
    assert_some_were_accepted_and_some_not(&drafted);

    let stop = [plain.text[7..12].to_owned()];
    let stopped = answer(with_script(tiny_model(), &plain), request(&stop)).await;
    assert_eq!(
        (&*stopped.text, stopped.tokens.len()),
        (&plain.text[..7], 12)
    );
}

/// Pearson's statistic of the two tokens after the first, against the model's own probabilities.
/// Only `A` and `B` are allowed, and `A` is always guessed.
async fn chi_squared(rule: fn() -> Box<dyn Constraint>) -> f64 {
    const ANSWERS: u64 = 400;
    let coordinator = tiny_model()
        .scripted_drafts(|_| vec![A; 7])
        .start()
        .await
        .unwrap();
    let mut counts = [[0.0; 2]; 2];
    for seed in 0..ANSWERS {
        let mut sampling = Sampling::default();
        (sampling.seed, sampling.temperature) = (seed, HEAT);
        let mut request = Request::new(vec![A]).max_tokens(4).sampling(sampling);
        request.constraint = Some(rule());
        let answer = ask(&coordinator, request).await;
        assert!(answer.finish.drafted_tokens >= 2);
        counts[usize::from(answer.tokens[1].id == B)][usize::from(answer.tokens[2].id == B)] += 1.0;
    }
    let chance = async |before: Vec<u32>, token: u32| {
        let mut weights = Vec::new();
        for last in [token, A + B - token] {
            let score = coordinator
                .score([&before[..], &[last]].concat())
                .await
                .unwrap();
            weights.push(f64::from(score.logprobs[before.len() - 1] / HEAT).exp());
        }
        weights[0] / (weights[0] + weights[1])
    };
    let mut statistic = 0.0;
    for (first, counts) in [A, B].into_iter().zip(counts) {
        for (second, count) in [A, B].into_iter().zip(counts) {
            let both = chance(vec![A, A], first).await * chance(vec![A, A, first], second).await;
            let expected = ANSWERS as f64 * both;
            assert!(expected >= 10.0, "{expected}");
            statistic += (count - expected).powi(2) / expected;
        }
    }
    statistic
}

const A: u32 = 97;
const B: u32 = 98;
const HEAT: f32 = 2.0;

/// A broken rule of acceptance: a guess that the sampler does not pick gets a second chance.
struct SecondChance(Allowed);

impl Constraint for SecondChance {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        // With odds of `x` for the guess, two draws give it odds of `x * (2 + x)`.
        let odds = ((logits[A as usize] - logits[B as usize]) / HEAT).exp();
        logits[A as usize] += HEAT * (2.0 + odds).ln();
        self.0.mask(logits)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.accept(token)
    }
}

#[tokio::test]
async fn the_sampled_distribution_is_the_models() {
    /// One sample in a thousand exceeds it, with three degrees of freedom.
    const CRITICAL: f64 = 16.27;
    fn allowed() -> Allowed {
        Allowed(vec![vec![A], vec![A, B], vec![A, B], vec![A]])
    }
    let exact = chi_squared(|| Box::new(allowed())).await;
    let broken = chi_squared(|| Box::new(SecondChance(allowed()))).await;
    assert!(exact < CRITICAL && broken > CRITICAL, "{exact}, {broken}");
}

#[tokio::test]
async fn text_that_repeats_is_drafted_by_default() {
    let repeated = || {
        let mut request = request(Sampling::greedy());
        request.constraint = Some(Box::new(Allowed(PROMPT.map(|id| vec![id]).into())));
        request
    };
    let plain = answer(tiny_model().speculate(Speculate::Off), repeated()).await;
    for builder in [tiny_model(), tiny_model().speculate(Speculate::Ngram)] {
        let drafted = answer(builder, repeated()).await;
        assert!(drafted.tokens == plain.tokens && drafted.finish.accepted_tokens > 0);
    }
}

#[tokio::test]
async fn a_model_that_drafts_for_itself_is_never_wrong() {
    for family in ["gemma4", "qwen3_5", "nemotron_h", "llama"] {
        let model = fixture("tiny").join(family);
        let builder = on_cpu(&model, SPLITS[0]).draft_model(model.to_str().unwrap());
        let plain = greedy(builder.clone().speculate(Speculate::Off)).await;
        let coordinator = builder.speculate(Speculate::Draft).start().await.unwrap();
        let Completion { tokens, finish, .. } =
            ask(&coordinator, request(Sampling::greedy())).await;
        assert!(tokens == plain.tokens, "{family}");
        assert!(finish.accepted_tokens >= TOKENS / 3, "{family}: {finish:?}");
        assert_eq!(finish.accepted_tokens, finish.drafted_tokens, "{family}");

        // The next turn finds a page in both caches.
        let mut next = request(Sampling::greedy());
        next.prompt = [&PROMPT[..], &ids(&plain)].concat().into();
        let finish = ask(&coordinator, next).await.finish;
        assert!(finish.cached_tokens > 0, "{family}");
        assert!(
            10 * finish.accepted_tokens > 8 * finish.drafted_tokens,
            "{family}: {finish:?}"
        );
    }
}

/// The text in which each token after `PROMPT` and one more is the guess of the model's MTP layer.
fn text_of_mtp(path: &Path) -> Vec<u32> {
    let model = Model::open(path, &Default::default()).unwrap();
    let cpu = Device::cpu(CpuOptions::new(1, false)).unwrap();
    let load = |draft| DraftDecoder::load(&Placer::new(cpu.clone(), Default::default()), draft);
    let whole = DraftModel::new(model.clone());
    let (main, mtp) = (load(&whole).unwrap(), load(model.mtp().unwrap()).unwrap());
    let (mut text, mut previous) = (
        [&PROMPT[..], &[11]].concat(),
        Rows::zeros(1, model.hidden()),
    );
    for start in 0..PROMPT.len() + TOKENS {
        let span = Span {
            tokens: vec![text[start]],
            start,
            pages: vec![0, 1, 2],
            outputs: 1,
            ..Span::default()
        };
        let batch = Batch { spans: vec![span] };
        let guess = argmax(mtp.step(&batch, &previous).unwrap().logits.values());
        previous = main.step(&batch, &previous).unwrap().hidden;
        text.extend((start + 1 == text.len()).then_some(guess));
    }
    text.split_off(PROMPT.len())
}

#[tokio::test]
async fn an_mtp_layer_drafts_under_every_split() {
    for (family, file) in [
        ("qwen3_5_moe", ""),
        ("glm4_moe", "model.gguf"),
        ("glm4_moe_lite", ""),
    ] {
        let model = fixture("mtp").join(family).join(file);
        let text = text_of_mtp(&model);
        let steered = || {
            let mut request = request(Sampling::greedy());
            request.constraint = Some(Box::new(Allowed(text.iter().map(|&id| vec![id]).collect())));
            request
        };
        for split in SPLITS {
            let builder = on_cpu(&model, split).chunk(7);
            let plain = answer(builder.clone().speculate(Speculate::Off), steered()).await;
            let drafted = answer(builder.speculate(Speculate::Mtp), steered()).await;
            let context = format!("{family} under {split:?}: {:?}", drafted.finish);
            assert!(drafted.tokens == plain.tokens, "{context}");
            // The first guess of every step is right. By chance, one in a hundred would be.
            assert!(drafted.finish.accepted_tokens >= TOKENS / 3, "{context}");
        }
    }
}

#[tokio::test]
async fn a_source_that_is_missing_or_of_another_vocabulary_is_refused() {
    let llama = fixture("tiny/llama");
    let llama = llama.to_str().unwrap();
    for (builder, expected) in [
        (
            tiny_model().speculate(Speculate::Mtp),
            "tiny has no MTP layer".into(),
        ),
        (
            tiny_model().speculate(Speculate::Draft),
            "--draft-model".into(),
        ),
        (
            tiny_model().draft_model(llama),
            format!("{llama} has another vocabulary than tiny: it has 96 tokens, not 258"),
        ),
    ] {
        let message = builder.start().await.unwrap_err().to_string();
        assert!(message.contains(&expected), "{message}");
    }
}
