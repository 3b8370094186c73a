//! The handle as a service uses it.

use std::time::Duration;

use futures::{StreamExt, future::join_all};
use partita::*;

use crate::{reference::*, tiny::has_adapter};

fn tiny(name: &str) -> Builder {
    Coordinator::builder().model(fixture("tiny").join(name).to_str().unwrap())
}

pub(crate) fn prompt(length: u32, salt: u32) -> Vec<u32> {
    (0..length)
        .map(|i| 3 + (i * i + salt * (i + 1)) % 90)
        .collect()
}

pub(crate) fn request(prompt: Vec<u32>, tokens: usize) -> Request {
    let mut request = Request::new(prompt).max_tokens(tokens);
    (request.ignore_stop_tokens, request.logprobs) = (true, Some(0));
    request
}

pub(crate) async fn answer(coordinator: &Coordinator, request: Request) -> Completion {
    coordinator
        .generate(request)
        .await
        .unwrap()
        .complete()
        .await
        .unwrap()
}

/// Scores the answer's own tokens on `judge`, since texts may part at a near tie.
pub(crate) async fn assert_judged_alike(
    judge: &Coordinator,
    mut ids: Vec<u32>,
    answer: &Completion,
) {
    let first = ids.len() - 1;
    ids.extend(answer.tokens.iter().map(|token| token.id));
    let found: Vec<_> = answer
        .tokens
        .iter()
        .map(|token| token.logprob.unwrap())
        .collect();
    assert_within_rounding(
        &found,
        &judge.score(ids).await.unwrap().logprobs[first..],
        "an answer",
    );
}

async fn eventually(coordinator: &Coordinator, holds: impl Fn(Status) -> bool) {
    for _ in 0..6000 {
        if holds(coordinator.status()) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never came to pass: {:?}", coordinator.status());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_seed_gives_the_same_bits_on_every_run() {
    let run = async |seed| {
        let coordinator = tiny("granitemoe").ranks(3).start().await.unwrap();
        let mut request = request(prompt(250, 1), 30);
        request.sampling.seed = seed;
        let spawned = tokio::spawn(async move { answer(&coordinator, request).await.tokens });
        spawned.await.unwrap()
    };
    assert_eq!(run(7).await, run(7).await);
    assert_ne!(run(7).await, run(8).await);
}

#[tokio::test]
async fn an_answer_is_the_same_alone_among_others_and_after_a_prefix_hit() {
    for name in ["granitemoe", "gpt_oss", "nemotron_h_moe"] {
        let judge = tiny(name).start().await.unwrap();
        let coordinator = tiny(name).ranks(2).start().await.unwrap();
        // The longest are attended in two halves.
        let prompts: Vec<_> = (0..16).map(|i| prompt(20 * i + 1, i)).collect();
        let alone = answer(&coordinator, request(prompt(300, 99), 20)).await;
        assert_judged_alike(&judge, prompt(300, 99), &alone).await;
        let together = prompts
            .iter()
            .map(|ids| answer(&coordinator, request(ids.clone(), 20)));
        for (ids, answer) in prompts.iter().zip(join_all(together).await) {
            assert_judged_alike(&judge, ids.clone(), &answer).await;
        }
        let again = answer(&coordinator, request(prompt(300, 99), 20)).await;
        assert_eq!(again.finish.cached_tokens, 288, "{name}");
        assert_judged_alike(&judge, prompt(300, 99), &again).await;
        assert_every_rank_computed(&coordinator, name);
    }
}

#[tokio::test]
async fn recurrent_and_windowed_chats_resume_under_every_split() {
    let cpu = [Split::Layers, Split::Tensor].map(|split| (DeviceChoice::Cpu, 2, split));
    let gpu = has_adapter().then_some((DeviceChoice::Gpu(None), 1, Split::Experts));
    for name in ["nemotron_h_moe", "qwen3_5_moe", "gemma4", "gpt_oss"] {
        let judge = tiny(name).device(DeviceChoice::Cpu).start().await.unwrap();
        for (device, ranks, split) in cpu.into_iter().chain(gpu) {
            let builder = tiny(name).device(device).ranks(ranks).split(split);
            let coordinator = builder.start().await.unwrap();
            let turn = async |ids: Vec<u32>, cached: usize| {
                let answer = answer(&coordinator, request(ids.clone(), 24)).await;
                assert_eq!(
                    answer.finish.cached_tokens, cached,
                    "{name} by {split} on {device}"
                );
                assert_judged_alike(&judge, ids, &answer).await;
                answer.tokens.iter().map(|token| token.id).collect()
            };
            let reply = turn(prompt(110, 1), 0).await;
            turn([prompt(110, 1), reply, prompt(3, 2)].concat(), 128).await;
            turn([prompt(98, 1), prompt(3, 3)].concat(), 96).await;
            assert_every_rank_computed(&coordinator, name);
        }
    }
}

#[tokio::test]
async fn sliding_windows_leave_the_memory_to_a_longer_context() {
    let judge = tiny("gpt_oss").context(4000);
    // With every page of 4 KiB in both layers, this would hold 3,200 tokens.
    let memory = 800 << 10;
    let coordinator = judge
        .clone()
        .max_sequences(1)
        .kv_memory(memory)
        .start()
        .await
        .unwrap();
    let long = answer(&coordinator, request(prompt(3900, 1), 20)).await;
    assert_judged_alike(&judge.start().await.unwrap(), prompt(3900, 1), &long).await;
}

#[tokio::test]
async fn a_full_cache_pauses_requests_instead_of_failing_them() {
    let judge = tiny("llama").start().await.unwrap();
    // Eight pages, where the three answers need twelve.
    let coordinator = tiny("llama").kv_memory(64 << 10).start().await.unwrap();
    let asked = (0..3).map(|i| answer(&coordinator, request(prompt(8, i), 110)));
    for (i, answer) in (0..).zip(join_all(asked).await) {
        assert_eq!(answer.finish.generated_tokens, 110);
        assert_judged_alike(&judge, prompt(8, i), &answer).await;
    }
    assert!(coordinator.status().pauses > 0);
    eventually(&coordinator, |status| status.kv_pages_used == 0).await;
}

/// Takes its time, so that a request is still running when a test acts on it.
struct Dawdle;

impl Constraint for Dawdle {
    fn mask(&mut self, _: &mut [f32]) -> Result<(), String> {
        std::thread::sleep(Duration::from_millis(20));
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }
}

fn slow_request() -> Request {
    let mut request = request(prompt(4, 0), 500);
    request.constraint = Some(Box::new(Dawdle));
    request
}

#[tokio::test]
async fn the_queue_is_bounded_and_a_dropped_stream_frees_its_place() {
    let coordinator = tiny("llama")
        .max_sequences(1)
        .max_queue(1)
        .start()
        .await
        .unwrap();
    let mut first = coordinator.generate(slow_request()).await.unwrap();
    let second = coordinator
        .generate(request(prompt(4, 0), 5))
        .await
        .unwrap();
    assert!(matches!(
        coordinator.generate(slow_request()).await,
        Err(Error::Busy)
    ));
    first.next().await.unwrap().unwrap();
    drop(first);
    assert_eq!(second.complete().await.unwrap().tokens.len(), 5);
    eventually(&coordinator, |status| {
        status.running + status.kv_pages_used == 0
    })
    .await;
    assert!(coordinator.status().generated_tokens < 500);
}

#[tokio::test]
async fn shutting_down_ends_answers_and_other_handles() {
    let coordinator = tiny("llama").ranks(2).start().await.unwrap();
    let running = coordinator.generate(slow_request()).await.unwrap();
    coordinator.clone().shutdown().await;
    assert!(matches!(running.complete().await, Err(Error::Stopped)));
    assert!(matches!(
        coordinator.score(vec![1, 2]).await,
        Err(Error::Stopped)
    ));
}

#[tokio::test]
async fn dropping_the_last_handle_stops_the_cluster() {
    let coordinator = tiny("llama").ranks(3).start().await.unwrap();
    let events = coordinator.events();
    drop(coordinator);
    // The stream ends only when the coordinator and every supervisor of a rank are gone.
    tokio::time::timeout(Duration::from_secs(60), events.count())
        .await
        .unwrap();
}

#[tokio::test]
async fn an_answer_ends_with_the_context() {
    let coordinator = tiny("llama").context(40).start().await.unwrap();
    let finish = answer(&coordinator, request(prompt(30, 0), 99))
        .await
        .finish;
    assert_eq!(
        (finish.reason, finish.generated_tokens),
        (FinishReason::Length, 10)
    );
    let refusal = coordinator
        .generate(request(prompt(40, 0), 1))
        .await
        .unwrap_err();
    assert!(matches!(
        refusal,
        Error::ContextExceeded {
            tokens: 40,
            room: 39
        }
    ));
    assert_eq!(
        coordinator.score(prompt(40, 0)).await.unwrap().argmax.len(),
        40
    );
}

#[tokio::test]
async fn nothing_is_explained_once_recording_is_off() {
    let coordinator = tiny("llama").ranks(2).start().await.unwrap();
    for (recording, ranks_awaited) in [(Recording::Totals, 1), (Recording::Off, 0)] {
        coordinator.record(recording).await.unwrap();
        coordinator.score(prompt(4, 0)).await.unwrap();
        assert_eq!(
            coordinator.explain().await.unwrap().waits.len(),
            ranks_awaited
        );
    }
}
