//! Published models against transformers. They are downloaded, so these tests run only on request,
//! and SmolLM2's in `.ci/run`:
//! `cargo test --release -p partita-tests -- --ignored --nocapture published --skip gguf`.

use partita::{Builder, Chat, Coordinator, Message, Request, Sampling, Split};
use serde::Deserialize;

use crate::{library::answer, reference::*};

#[derive(Deserialize)]
struct Record {
    model: String,
    texts: Vec<Expected>,
    chats: Vec<Conversation>,
}

#[derive(Deserialize)]
struct Conversation {
    messages: Vec<Said>,
    prompt_ids: Vec<u32>,
    tokens: Vec<u32>,
    margins: Vec<f32>,
}

#[derive(Deserialize)]
struct Said {
    role: String,
    content: String,
}

/// `replies` is false for quantised files, whose greedy replies may part sooner.
async fn check(record: &Record, settings: Builder, tolerance: f32, replies: bool, context: &str) {
    let coordinator = settings.start().await.unwrap();
    let mut mean = 0.0;
    for expected in &record.texts {
        let score = coordinator.score(expected.text.as_str()).await.unwrap();
        assert_eq!(score.ids, expected.ids, "{context}");
        let errors = errors(&score.logprobs, &expected.logprobs);
        mean += errors.iter().sum::<f32>() / (errors.len() * record.texts.len()) as f32;
    }
    eprintln!("{context}: mean error {mean:.4}");
    assert!(mean <= tolerance, "{context}: mean error {mean}");
    for Conversation {
        messages,
        prompt_ids,
        tokens,
        margins,
    } in &record.chats
    {
        let chat = Chat::new(
            messages
                .iter()
                .map(|said| Message::new(&said.role, &said.content)),
        );
        assert_eq!(
            &coordinator.tokenize(chat.clone()).await.unwrap(),
            prompt_ids,
            "{context}"
        );
        let certain = margins.iter().take_while(|&&margin| margin >= 0.25).count();
        if replies && certain > 0 {
            let request = Request::new(chat)
                .max_tokens(certain)
                .sampling(Sampling::greedy());
            let reply = answer(&coordinator, request).await;
            let ids: Vec<_> = reply.tokens.iter().map(|token| token.id).collect();
            assert_eq!(ids, tokens[..certain], "{context}");
        }
    }
    assert_every_rank_computed(&coordinator, context);
}

/// A split, its ranks, its stages, and the chunk.
type Case = (Split, usize, Option<usize>, usize);

/// One rank, and each split once.
const FEW_CASES: [Case; 4] = [
    (Split::Auto, 1, None, 512),
    (Split::Experts, 3, None, 512),
    (Split::Layers, 2, None, 512),
    (Split::Tensor, 5, Some(2), 512),
];

fn other_cases() -> impl Iterator<Item = Case> {
    let sizes = [(2, 7), (3, 512), (7, 512), (2, 1)];
    let splits = [Split::Experts, Split::Layers, Split::Tensor].into_iter();
    let cases =
        splits.flat_map(move |split| sizes.map(|(ranks, chunk)| (split, ranks, None, chunk)));
    cases.filter(|case| !FEW_CASES.contains(case))
}

async fn check_checkpoint(name: &str, cases: impl IntoIterator<Item = Case>) {
    let record: Record = read(&fixture(name));
    for (split, ranks, stages, chunk) in cases {
        let settings = Coordinator::builder()
            .model(&record.model)
            .ranks(ranks)
            .split(split)
            .chunk(chunk);
        let settings = stages.into_iter().fold(settings, Builder::stages);
        check(
            &record,
            settings,
            0.03,
            true,
            &format!("{name}, {split}, {ranks} ranks, chunk {chunk}"),
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "downloads a model"]
async fn granite() {
    check_checkpoint("granite.json", other_cases().chain(FEW_CASES)).await;
}

#[tokio::test]
#[ignore = "downloads a model"]
async fn smollm2() {
    check_checkpoint("smollm2.json", FEW_CASES).await;
}

#[tokio::test]
#[ignore = "downloads a model"]
async fn smollm2_in_other_cases() {
    check_checkpoint("smollm2.json", other_cases()).await;
}

/// The bounds are 1.2 times llama.cpp's error on the same files.
#[tokio::test]
#[ignore = "needs PARTITA_PEER, the folder that benches/llama-cpp.sh makes"]
async fn granite_gguf() {
    let record: Record = read(&fixture("granite.json"));
    let folder = std::env::var("PARTITA_PEER").expect("PARTITA_PEER names the folder");
    let device = std::env::var("PARTITA_DEVICE").map_or(Default::default(), |d| d.parse().unwrap());
    let bounds = [
        ("BF16", 0.03),
        ("Q8_0", 1.2 * 0.053),
        ("Q4_K_M", 1.2 * 0.265),
        ("Q4_0", 1.2 * 0.337),
    ];
    for ((format, bound), ranks) in bounds.into_iter().flat_map(|case| [(case, 1), (case, 3)]) {
        let model = format!("{folder}/granite-{format}.gguf");
        let settings = Coordinator::builder()
            .model(model)
            .ranks(ranks)
            .device(device);
        check(
            &record,
            settings,
            bound,
            format == "BF16",
            &format!("{format}, {ranks} ranks"),
        )
        .await;
    }
}
