//! Ranks that are running already.

use partita::{Health, RankState};

use crate::support::*;

#[tokio::test]
async fn a_rank_serves_one_coordinator_at_a_time() {
    let site = Site::new();
    let (_rank, address) = site.listen("127.0.0.1:0", "keys.pem");
    site.write_with(format!("localhost:{}", address.port()));
    let first = site.builder().start().await.unwrap();
    let second = site.builder().start().await.unwrap();
    assert_says(
        &rank(&second, 1).problem.unwrap(),
        "busy with another coordinator",
    );
    let checkup = site.builder().check().await.unwrap().remove(1);
    assert!(
        checkup.problem.is_none() && checkup.round_trip_seconds.is_some(),
        "{checkup:?}"
    );
    assert_says(
        &checkup.running_job.unwrap(),
        "the coordinator at 127.0.0.1",
    );
    let plan = site.builder().plan().await.unwrap();
    assert!(
        plan.running_job.is_some() && plan.ranks[1].shard_bytes > 0,
        "{plan:?}"
    );
    assert_all_work(&first).await;
    first.shutdown().await;
    eventually("the second has it", || {
        second.status().health == Health::Healthy
    })
    .await;
    assert_all_work(&second).await;
    assert_eq!(rank(&second, 1).shipped_bytes, 0);
}

#[tokio::test]
async fn a_rank_that_is_stopped_says_so_and_rejoins() {
    let site = Site::new();
    let (process, address) = site.listen("127.0.0.1:0", "keys.pem");
    site.write_with(address);
    let coordinator = site.builder().start().await.unwrap();
    assert_all_work(&coordinator).await;
    signal(process.0.id(), "TERM");
    eventually("it is absent", || {
        rank(&coordinator, 1).state == RankState::Absent
    })
    .await;
    assert_says(&rank(&coordinator, 1).problem.unwrap(), "it was stopped");
    assert_eq!(coordinator.status().failovers, 0);
    assert_answers(&coordinator, || ()).await;
    drop(process);
    let _again = site.listen(&address.to_string(), "keys.pem");
    eventually("it is back", || {
        coordinator.status().health == Health::Healthy
    })
    .await;
    assert_all_work(&coordinator).await;
}

#[test]
fn ipv6_works() {
    if std::net::UdpSocket::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this machine has no IPv6");
    }
    let site = Site::new();
    let (_rank, address) = site.listen("[::1]:0", "keys.pem");
    site.write_with(address);
    assert_scored_together(&site.run(&SCORE), 2);
}

#[test]
fn other_keys_are_refused_and_missing_ones_explained() {
    let site = Site::new();
    let (_rank, address) = site.listen("127.0.0.1:0", "theirs.pem");
    site.write_with(address);
    assert_says(
        &log(&site.run(&SCORE)),
        "make keys once with `partita init`",
    );

    partita::create_keys(site.path("keys.pem")).unwrap();
    let output = site.run(&SCORE);
    // Left alone, the coordinator's own rank needs no exchanges either.
    assert_eq!(
        assert_scored_together(&output, 0)["ranks"][1]["shipped_bytes"],
        0
    );
    assert_says(
        &log(&output),
        "rank far is unreachable: its keys are not this cluster's",
    );

    std::fs::copy(site.path("theirs.pem"), site.path("keys.pem")).unwrap();
    assert_scored_together(&site.run(&SCORE), 2);
}

#[tokio::test]
async fn a_ping_checks_the_keys_and_leaves_the_job_alone() {
    let site = Site::new();
    let (_rank, address) = site.listen("127.0.0.1:0", "keys.pem");
    site.write_with(address);
    let coordinator = site.builder().start().await.unwrap();
    let ping = |keys| {
        let mut command = site.command(env!("CARGO_BIN_EXE_partita"));
        command.args(["ping", &address.to_string(), "--keys", keys]);
        command.output().unwrap()
    };
    assert!(ping("keys.pem").status.success());
    partita::create_keys(site.path("other.pem")).unwrap();
    let refused = ping("other.pem");
    assert_eq!(refused.status.code(), Some(1));
    assert_says(&log(&refused), "keys are not this cluster's");
    assert_all_work(&coordinator).await;
}
