//! Telling a lost rank from a busy one.

use std::{ops::Range, time::Duration};

use partita::{
    Health, RankState,
    simulation::{Fault, Scenario},
};
use tokio::time::sleep;

use crate::support::*;

/// Strikes rank 2 at several points of a token.
fn assert_noticed(fault: Fault, within: Range<f64>, cause: &'static str) {
    for offset in (0..100).step_by(20).map(Duration::from_millis) {
        let within = within.clone();
        play(Scenario::new(3), async move |cluster| {
            let coordinator = start(&cluster).await;
            let answer = begin(&coordinator).await;
            sleep(offset).await;
            assert!(
                coordinator.status().ranks[2].exchanges >= 15,
                "it must have had work"
            );
            cluster.inject(2, fault);
            let struck = cluster.now();
            let answer = answer.complete().await.unwrap();
            let [(noticed, rank, why)] = &losses(&cluster)[..] else {
                panic!("one loss is due")
            };
            assert!(
                within.contains(&(*noticed - struck).as_secs_f64()),
                "struck at {struck:?}"
            );
            assert!(rank == "2" && why.contains(cause));
            let status = coordinator.status();
            assert!(status.covered_exchanges > 0 && status.health == Health::Degraded);
            answer
        });
    }
}

#[test]
fn a_killed_frozen_or_cut_off_rank_is_noticed_within_two_seconds() {
    for fault in [Fault::Crash, Fault::Freeze, Fault::Partition, Fault::Mute] {
        assert_noticed(fault, 0.0..2.0, "does not answer");
    }
}

#[test]
fn a_rank_that_speaks_but_cannot_hear_is_noticed() {
    assert_noticed(Fault::Deaf, 0.0..4.0, "does not answer");
}

#[test]
fn a_hung_rank_is_noticed_a_little_later() {
    assert_noticed(Fault::Hang, 2.0..6.0, "its computation has hung");
}

#[test]
fn a_failing_rank_gives_its_own_cause_at_once() {
    assert_noticed(
        Fault::BrokenDevice,
        0.0..0.2,
        "its device has stopped working",
    );
}

#[test]
fn a_rank_that_still_hangs_is_not_taken_back() {
    play(Scenario::new(3), async |cluster| {
        let coordinator = start(&cluster).await;
        cluster.inject(1, Fault::Hang);
        answer(&coordinator).await.unwrap();
        sleep(seconds(20.0)).await;
        assert_eq!(coordinator.status().ranks[1].state, RankState::Absent);
        cluster.heal(1);
        until_health(&coordinator, Health::Healthy).await;
        assert_eq!(losses(&cluster).len(), 1);
        answer(&coordinator).await.unwrap()
    });
}

#[test]
fn a_busy_rank_is_never_taken_for_dead() {
    let mut scenario = Scenario::new(3);
    scenario.network.loss = 0.05;
    play(scenario, async |cluster| {
        let coordinator = start(&cluster).await;
        cluster.inject(1, Fault::Busy(seconds(180.0)));
        let answer = answer(&coordinator).await.unwrap();
        assert!(coordinator.status().ranks[1].compute_time > seconds(180.0));
        assert_eq!(losses(&cluster), []);
        answer
    });
}

#[test]
fn an_idle_cluster_keeps_its_ranks_and_still_notices_a_loss() {
    play(Scenario::new(3), async |cluster| {
        let coordinator = start(&cluster).await;
        sleep(seconds(60.0)).await;
        assert_eq!(losses(&cluster), []);
        cluster.inject(1, Fault::Crash);
        sleep(seconds(2.0)).await;
        assert_eq!(losses(&cluster).len(), 1);
        answer(&coordinator).await.unwrap()
    });
}
