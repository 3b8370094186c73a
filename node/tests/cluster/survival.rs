//! Started ranks die, freeze and return; and they end with their coordinator.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use futures::StreamExt;
use partita::{Coordinator, Error, Event, Health};

use crate::support::*;

/// Sends `blow` to the rank in `seat` during an answer, and sees the answer go on and the rank
/// return. Gives the cause that was reported.
pub(crate) async fn survive(coordinator: &Coordinator, seat: usize, blow: &'static str) -> String {
    assert_all_work(coordinator).await;
    let before = rank(coordinator, seat);
    let (victim, mut events) = (pid(&before.name).unwrap(), coordinator.events());
    assert_answers(coordinator, move || signal(victim, blow)).await;
    assert!(
        coordinator.status().covered_exchanges > 0,
        "it held no work"
    );
    let Some(Event::RankLost { rank: name, cause }) = events.next().await else {
        panic!()
    };
    assert_eq!(name, before.name);

    eventually("a new process holds the shard", || {
        let status = coordinator.status();
        let restarted = pid(&name).is_some_and(|pid| pid != victim);
        restarted && status.health == Health::Healthy
    })
    .await;
    assert_all_work(coordinator).await;
    let after = rank(coordinator, seat);
    assert_eq!(after.shard_bytes, before.shard_bytes);
    assert_eq!(
        after.shipped_bytes, before.shipped_bytes,
        "its cache was not used"
    );
    cause
}

async fn three_ranks(site: &Site) -> Coordinator {
    site.write(&[HERE, &site.process("a"), &site.process("b")]);
    site.builder().start().await.unwrap()
}

#[tokio::test]
async fn a_killed_rank_is_covered_and_restarted() {
    let site = Site::new();
    let coordinator = three_ranks(&site).await;
    assert_says(&survive(&coordinator, 1, "KILL").await, "SIGKILL");
    coordinator.shutdown().await;
    eventually("the ranks end", || {
        pid(&site.name("a")).or(pid(&site.name("b"))).is_none()
    })
    .await;
}

#[tokio::test]
async fn a_frozen_rank_is_covered_and_replaced() {
    let site = Site::new();
    assert_says(
        &survive(&three_ranks(&site).await, 2, "STOP").await,
        "does not answer",
    );
}

#[tokio::test]
async fn requests_fail_while_the_survivors_are_too_small() {
    let site = Site::new();
    site.write(&[&format!("{HERE}memory = '250 KiB'"), &site.process("a")]);
    let coordinator = site.builder().start().await.unwrap();
    assert_all_work(&coordinator).await;
    signal(pid(&site.name("a")).unwrap(), "KILL");
    eventually("it is unavailable", || {
        coordinator.status().health == Health::Unavailable
    })
    .await;
    let refusal = answer(&coordinator, || ()).await.unwrap_err();
    assert!(matches!(refusal, Error::DoesNotFit { .. }), "{refusal}");
    eventually("it is healthy", || {
        coordinator.status().health == Health::Healthy
    })
    .await;
    assert_all_work(&coordinator).await;
}

/// Kills a busy coordinator outright once `name` has logged through it, and sees that rank end.
pub(crate) async fn assert_ends_with_coordinator(site: &Site, name: &str) {
    let mut command = site.partita(&["bench", "--prompt-tokens", "0", "--repeat", "1000000"]);
    command
        .env("RUST_LOG", "partita=info")
        .stderr(Stdio::piped());
    let mut coordinator = Process(command.spawn().unwrap());
    let mut log = BufReader::new(coordinator.0.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let relayed = log.find(|line| line.contains("serving the") || line.contains("unreachable"));
    assert_says(
        &relayed.unwrap(),
        &format!("[{name}] serving the coordinator"),
    );
    assert!(pid(name).is_some());
    drop(coordinator);
    eventually("the rank ends", || pid(name).is_none()).await;
}

#[tokio::test]
async fn a_child_ends_when_its_coordinator_is_killed() {
    let site = Site::new();
    // With this timeout only the closed input can end it in time.
    site.write(&["timeout = '10 min'", HERE, &site.process("a")]);
    assert_ends_with_coordinator(&site, &site.name("a")).await;
}

#[test]
fn a_job_starts_without_a_rank_that_cannot() {
    let site = Site::new();
    let missing = format!("{}binary = './nothing'", site.process("a"));
    let failing = format!("{}binary = 'false'", site.process("b"));
    site.write(&[HERE, &missing, &failing, &site.process("c")]);
    let output = site.run(&SCORE);
    assert_scored_together(&output, 2);
    assert_says(
        &log(&output),
        &format!("{} is unreachable: cannot run", site.name("a")),
    );
    assert_says(
        &log(&output),
        "its false process has ended (exit status: 1)",
    );
}

#[test]
fn any_mix_of_local_ranks_computes() {
    let site = Site::new();
    site.write(&[&site.process("a"), HERE, "[[rank]]\nshare = 2"]);
    assert_scored_together(&site.run(&SCORE), 3);
    site.write(&[&site.process("a")]);
    assert_scored_together(&site.run(&SCORE), 1);
}
