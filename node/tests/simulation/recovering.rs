//! Where the weights go when ranks leave and return.

use std::{cell::RefCell, io};

use partita::{
    Error, Event, Health, RankState,
    simulation::{Fault, Scenario},
};
use tokio::time::sleep;

use crate::support::*;

thread_local!(static LOG: RefCell<Vec<u8>> = RefCell::default());

/// Keeps each simulation's log on its own thread.
struct Log;

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What the rank itself last said, as opposed to what the coordinator believes.
fn parts_held(rank: usize) -> usize {
    let log = LOG.with_borrow(|log| String::from_utf8_lossy(log).into_owned());
    let (_, rest) = log
        .rsplit_once(&format!("simulated machine {rank} holds "))
        .unwrap();
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_rank_that_returns_gets_its_shard_back_and_survivors_free_what_they_fostered() {
    let log = tracing_subscriber::fmt().with_env_filter("partita::rank::shards=debug");
    log.with_writer(|| Log).init();
    play(Scenario::new(3), async |cluster| {
        let coordinator = start(&cluster).await;
        let (home, parts) = (shards(&coordinator), [0, 1].map(parts_held));
        cluster.inject(2, Fault::Crash);
        answer(&coordinator).await.unwrap();
        let fostered = shards(&coordinator);
        assert_eq!(fostered[0] + fostered[1], home.iter().sum::<u64>());
        assert!(parts_held(0) > parts[0] && parts_held(1) > parts[1]);

        cluster.heal(2);
        let before = coordinator.status();
        while coordinator.status().health != Health::Healthy {
            answer(&coordinator).await.unwrap();
        }
        let answer = answer(&coordinator).await.unwrap();
        let after = coordinator.status();
        assert_eq!(
            (shards(&coordinator), [0, 1].map(parts_held)),
            (home, parts)
        );
        assert!(after.ranks[2].exchanges >= before.ranks[2].exchanges + 100);
        assert_eq!(
            after.covered_exchanges, before.covered_exchanges,
            "it joins between steps"
        );
        assert_eq!(
            after.ranks[2].shipped_bytes, before.ranks[2].shipped_bytes,
            "from its cache"
        );
        answer
    });
}

#[test]
fn a_damaged_cache_is_filled_again() {
    play(Scenario::new(2), async |cluster| {
        let coordinator = start(&cluster).await;
        cluster.inject(1, Fault::Crash);
        cluster.inject(1, Fault::DamagedDisk);
        until_health(&coordinator, Health::Degraded).await;
        cluster.heal(1);
        until_health(&coordinator, Health::Healthy).await;
        let rank = &coordinator.status().ranks[1];
        assert_eq!(rank.shipped_bytes, 2 * rank.shard_bytes);
        answer(&coordinator).await.unwrap()
    });
}

#[test]
fn a_rank_that_keeps_dropping_out_is_left_out() {
    play(Scenario::new(3), async |cluster| {
        let coordinator = start(&cluster).await;
        let state = || coordinator.status().ranks[1].state;
        let mut absences = Vec::new();
        while state() == RankState::Present {
            cluster.inject(1, Fault::Partition);
            until(|| state() != RankState::Present).await;
            cluster.heal(1);
            let lost = cluster.now();
            until(|| state() != RankState::Absent).await;
            absences.push(cluster.now() - lost);
        }
        assert!(
            absences.len() == 4 && absences[2] > 2 * absences[0],
            "{absences:?}"
        );
        sleep(seconds(30.0)).await;
        assert_eq!((state(), shards(&coordinator)[1]), (RankState::LeftOut, 0));
        let left_out = Event::RankLeftOut { rank: "1".into() };
        assert!(cluster.events().iter().any(|(_, event)| *event == left_out));
        answer(&coordinator).await.unwrap()
    });
}

#[test]
fn survivors_that_cannot_carry_the_model_say_so_until_the_rank_returns() {
    let (mut scenario, bytes) = (Scenario::new(3), model_bytes());
    scenario
        .ranks
        .iter_mut()
        .for_each(|machine| machine.memory = bytes * 2 / 5);
    play(scenario, async |cluster| {
        let coordinator = start(&cluster).await;
        let interrupted = begin(&coordinator).await;
        cluster.inject(2, Fault::Crash);
        let struck = cluster.now();
        for refused in [interrupted.complete().await, answer(&coordinator).await] {
            let cause = refused.unwrap_err();
            assert!(matches!(cause, Error::DoesNotFit { .. }));
            assert!(
                cause
                    .to_string()
                    .contains("short; rank 2 is absent: it does not answer")
            );
        }
        assert!(cluster.now() - struck < seconds(2.5));
        let status = coordinator.status();
        assert_eq!(
            (status.health, status.kv_pages_used),
            (Health::Unavailable, 0)
        );
        assert_eq!(status.ranks[2].shard_bytes, 0);
        cluster.heal(2);
        until_health(&coordinator, Health::Healthy).await;
        answer(&coordinator).await.unwrap()
    });
}

#[test]
fn a_cluster_that_has_lost_every_rank_recovers_with_one() {
    let mut scenario = Scenario::new(2);
    scenario.own_rank = false;
    play(scenario, async |cluster| {
        let coordinator = start(&cluster).await;
        (0..2).for_each(|rank| cluster.inject(rank, Fault::Partition));
        assert!(matches!(
            answer(&coordinator).await,
            Err(Error::DoesNotFit { .. })
        ));
        cluster.heal(1);
        until_health(&coordinator, Health::Degraded).await;
        answer(&coordinator).await.unwrap()
    });
}

#[test]
fn an_heir_can_be_lost_while_it_inherits() {
    for gap in [0.0, 0.05, 0.5, 1.5, 1.55, 1.8] {
        play(Scenario::new(4), async move |cluster| {
            let coordinator = start(&cluster).await;
            let answer = begin(&coordinator).await;
            cluster.inject(1, Fault::Crash);
            sleep(seconds(gap)).await;
            cluster.inject(2, Fault::Freeze);
            let answer = answer.complete().await.unwrap();
            assert_eq!(losses(&cluster).len(), 2);
            answer
        });
    }
}

#[test]
fn a_long_step_does_not_cost_a_returning_rank_its_place() {
    play(Scenario::new(3), async |cluster| {
        let coordinator = start(&cluster).await;
        cluster.inject(2, Fault::Crash);
        until_health(&coordinator, Health::Degraded).await;
        sleep(seconds(0.2)).await;
        cluster.inject(1, Fault::Busy(seconds(90.0)));
        cluster.inject(2, Fault::DamagedDisk);
        cluster.heal(2);
        let answer = answer(&coordinator).await.unwrap();
        assert_eq!(
            (losses(&cluster).len(), coordinator.status().health),
            (1, Health::Healthy)
        );
        answer
    });
}
