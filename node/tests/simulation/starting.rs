//! Starts that do not go smoothly.

use futures::future::join;
use partita::{
    Error, Event, GroupedOperationRequirement, Health, RankState,
    simulation::{Fault, Scenario},
    testing::tiny_model,
};
use tokio::time::sleep;

use crate::support::*;

#[test]
fn a_job_starts_without_an_unreachable_rank_which_joins_later() {
    play(Scenario::new(3), async |cluster| {
        cluster.inject(1, Fault::Crash);
        // Without drafts, each token is a step whose exchanges can be counted.
        let builder = tiny_model().speculate(partita::Speculate::Off);
        let coordinator = cluster.start(builder).await.unwrap();
        assert!(cluster.now() < seconds(2.5));
        let named = |event: &_| matches!(event, Event::RankUnreachable { rank, .. } if rank == "1");
        assert!(cluster.events().iter().any(|(_, event)| named(event)));
        assert_eq!(
            (coordinator.status().health, shards(&coordinator)[1]),
            (Health::Degraded, 0)
        );
        answer(&coordinator).await.unwrap();
        cluster.heal(1);
        until_health(&coordinator, Health::Healthy).await;
        let answer = answer(&coordinator).await.unwrap();
        assert_eq!(coordinator.status().ranks[1].exchanges, 100);
        answer
    });
}

#[test]
fn a_newcomer_whose_share_does_not_fit_does_not_stop_the_job() {
    let mut scenario = Scenario::new(3);
    scenario.ranks[2].memory = 1000;
    play(scenario, async |cluster| {
        cluster.inject(2, Fault::Crash);
        let coordinator = start(&cluster).await;
        cluster.heal(2);
        until(|| coordinator.status().ranks[2].state == RankState::Present).await;
        sleep(seconds(1.0)).await;
        answer(&coordinator).await.unwrap()
    });
}

#[test]
fn a_rank_can_be_lost_at_any_point_of_the_first_load() {
    let bytes = model_bytes();
    for (fault, moment) in [Fault::Crash, Fault::Freeze].into_iter().cycle().zip(0..10) {
        let mut scenario = Scenario::new(3);
        scenario.network.bytes_per_second = 100_000;
        play(scenario, async move |cluster| {
            let strike = async {
                until(|| cluster.events().len() == 3).await;
                sleep(seconds(0.05) * moment).await;
                cluster.inject(2, fault);
            };
            let (coordinator, ()) = join(start(&cluster), strike).await;
            assert_eq!(
                losses(&cluster).len(),
                1,
                "the loss must come before the start ends"
            );
            assert_eq!(shards(&coordinator)[..2].iter().sum::<u64>(), bytes);
            answer(&coordinator).await.unwrap()
        });
    }
}

#[test]
fn a_start_that_needs_the_unreachable_rank_names_it() {
    let mut scenario = Scenario::new(2);
    scenario.ranks[0].memory = model_bytes() * 2 / 3;
    let refused = scenario.run(async |cluster| {
        cluster.inject(1, Fault::Partition);
        cluster.start(tiny_model()).await.unwrap_err().to_string()
    });
    assert!(
        refused
            .unwrap()
            .contains("short; rank 1 is absent: it does not answer; add a machine")
    );
}

#[test]
fn missing_operations_are_all_reported_before_weights_move() {
    use GroupedOperationRequirement::*;
    let mut scenario = Scenario::new(4);
    scenario.ranks[1].operations = vec![GatedProduct, Relu2];
    scenario.ranks[3].operations.clear();
    let refused = scenario.run(async |cluster| {
        let builder = tiny_model().on_progress(|progress| panic!("{progress:?}"));
        cluster.start(builder).await.unwrap_err()
    });
    let Error::MissingOperations(missing) = refused.unwrap() else {
        panic!("another error")
    };
    let lacks = |rank: &str| (rank.to_owned(), vec![GatedProductTensorParallelPartial]);
    assert_eq!(missing, [lacks("1"), lacks("3")]);
}

#[test]
fn a_second_coordinator_is_told_that_the_ranks_are_busy_and_is_served_after_the_first() {
    let mut scenario = Scenario::new(2);
    scenario.own_rank = false;
    play(scenario, async |cluster| {
        let first = start(&cluster).await;
        let refusal = cluster.start(tiny_model()).await.unwrap_err().to_string();
        assert_eq!(
            refusal
                .matches("it is busy with another coordinator")
                .count(),
            2,
            "{refusal}"
        );
        answer(&first).await.unwrap();
        assert_eq!(losses(&cluster), []);
        first.shutdown().await;
        let second = start(&cluster).await;
        assert!(
            second
                .status()
                .ranks
                .iter()
                .all(|r| r.shard_bytes > 0 && r.shipped_bytes == 0)
        );
        answer(&second).await.unwrap()
    });
}

#[test]
fn a_rank_outlives_a_coordinator_that_vanishes() {
    play(Scenario::new(2), async |cluster| {
        let first = start(&cluster).await;
        cluster.inject(1, Fault::Partition);
        sleep(seconds(0.01)).await;
        first.shutdown().await;
        sleep(seconds(2.0)).await;
        cluster.heal(1);
        let second = start(&cluster).await;
        assert_eq!(second.status().health, Health::Healthy);
        answer(&second).await.unwrap()
    });
}
