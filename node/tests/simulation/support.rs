//! What the scripts have in common.

use std::time::Duration;

use futures::StreamExt;
use partita::{
    Answer, Completion, Coordinator, Event, Health, Request, Sampling,
    simulation::{Cluster, Scenario},
    testing::tiny_model,
};
use tokio::time::sleep;

pub(crate) fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub(crate) fn request() -> Request {
    let mut request = Request::new(vec![72, 101, 108, 108, 111]).max_tokens(20);
    (request.logprobs, request.ignore_stop_tokens) = (Some(0), true);
    request.sampling(Sampling::greedy())
}

pub(crate) async fn answer(coordinator: &Coordinator) -> partita::Result<Completion> {
    coordinator.generate(request()).await?.complete().await
}

/// An answer whose first five tokens have come.
pub(crate) async fn begin(coordinator: &Coordinator) -> Answer {
    let mut answer = coordinator.generate(request()).await.unwrap();
    assert_eq!(answer.by_ref().take(5).count().await, 5);
    answer
}

/// Plays a script that returns the end of an answer to [`request`], which must be that of one rank.
pub(crate) fn play(scenario: Scenario, script: impl AsyncFnOnce(Cluster) -> Completion + 'static) {
    let alone = Scenario::new(1).run(async |cluster| answer(&start(&cluster).await).await);
    let (found, expected) = (scenario.run(script).unwrap(), alone.unwrap().unwrap());
    assert_eq!(found.finish.generated_tokens, 20);
    for (found, expected) in found.tokens.iter().rev().zip(expected.tokens.iter().rev()) {
        assert_eq!(found.id, expected.id);
        assert!((found.logprob.unwrap() - expected.logprob.unwrap()).abs() < 2e-3);
    }
}

pub(crate) async fn start(cluster: &Cluster) -> Coordinator {
    cluster.start(tiny_model()).await.unwrap()
}

/// When, which rank, and why.
pub(crate) fn losses(cluster: &Cluster) -> Vec<(Duration, String, String)> {
    let loss = |(time, event)| match event {
        Event::RankLost { rank, cause } => Some((time, rank, cause)),
        _ => None,
    };
    cluster.events().into_iter().filter_map(loss).collect()
}

pub(crate) async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(seconds(0.01)).await;
    }
}

pub(crate) async fn until_health(coordinator: &Coordinator, health: Health) {
    until(|| coordinator.status().health == health).await;
}

pub(crate) fn shards(coordinator: &Coordinator) -> Vec<u64> {
    coordinator
        .status()
        .ranks
        .iter()
        .map(|rank| rank.shard_bytes)
        .collect()
}

/// What the ranks hold between them.
pub(crate) fn model_bytes() -> u64 {
    Scenario::new(1)
        .run(async |cluster| shards(&start(&cluster).await)[0])
        .unwrap()
}
