//! Ranks that hold state: pipeline stages, and the members of a group.

use futures::StreamExt;
use partita::{
    Coordinator, Cost, Event, Health, Request, Split,
    simulation::{Fault, ModelledCluster, Scenario},
    testing::tiny_model,
};
use tokio::time::sleep;

use crate::support::*;

fn split(ranks: usize, split: Split, stages: Option<usize>) -> Scenario {
    let mut scenario = Scenario::new(ranks);
    (scenario.split, scenario.stages) = (split, stages);
    scenario
}

/// Each stage as its number of layers, its split and its ranks, such as `2 tensor 0+1`.
fn stages(coordinator: &Coordinator) -> Vec<String> {
    let stages = coordinator.status().stages.into_iter();
    stages
        .map(|it| format!("{} {} {}", it.layers, it.split, it.ranks.join("+")))
        .collect()
}

#[test]
fn a_lost_stage_or_member_loses_no_token_and_takes_over_again() {
    let cases = [
        (
            split(2, Split::Layers, None),
            vec!["2 layers 0", "2 layers 1"],
        ),
        (split(3, Split::Tensor, None), vec!["4 tensor 0+1+2"]),
        (
            split(4, Split::Tensor, Some(2)),
            vec!["2 tensor 0+1", "2 tensor 2+3"],
        ),
        (
            split(4, Split::Experts, Some(2)),
            vec!["2 experts 0+1", "2 experts 2+3"],
        ),
    ];
    for (scenario, expected) in cases {
        for victim in 1..scenario.ranks.len() {
            let expected = expected.clone();
            play(scenario.clone(), async move |cluster| {
                let coordinator = start(&cluster).await;
                assert_eq!(stages(&coordinator), expected);
                let begun = begin(&coordinator).await;
                let before = coordinator.status().ranks.swap_remove(victim);
                assert!(before.exchanges > 0 && before.shard_bytes > 0, "{before:?}");
                cluster.inject(victim, Fault::Crash);
                let survived = begun.complete().await.unwrap();
                assert_eq!(losses(&cluster).len(), 1);

                cluster.heal(victim);
                while coordinator.status().health != Health::Healthy {
                    answer(&coordinator).await.unwrap();
                }
                answer(&coordinator).await.unwrap();
                let after = coordinator.status().ranks.swap_remove(victim);
                assert_eq!(stages(&coordinator), expected);
                assert!(after.exchanges > before.exchanges + 15);
                assert_eq!(after.shipped_bytes, before.shipped_bytes, "from its cache");
                survived
            });
        }
    }
}

#[test]
fn a_page_that_was_lost_leaves_the_prefix_cache() {
    play(split(2, Split::Layers, None), async |cluster| {
        let coordinator = start(&cluster).await;
        let cached = async || {
            let answer = coordinator
                .generate(Request::new(vec![7; 100]).max_tokens(1))
                .await
                .unwrap();
            answer.complete().await.unwrap().finish.cached_tokens
        };
        assert_eq!([cached().await, cached().await], [0, 96]);
        cluster.inject(1, Fault::Crash);
        assert_eq!(cached().await, 96, "it counts what it found when it began");
        cluster.heal(1);
        until_health(&coordinator, Health::Healthy).await;
        assert_eq!([cached().await, cached().await], [0, 96]);
        answer(&coordinator).await.unwrap()
    });
}

#[test]
fn survivors_that_are_too_small_answer_from_the_checkpoint() {
    let mut scenario = split(2, Split::Layers, None);
    scenario.ranks[0].memory = model_bytes() * 9 / 10;
    play(scenario, async |cluster| {
        let builder = tiny_model().context(64).speculate(partita::Speculate::Off);
        let coordinator = cluster.start(builder).await.unwrap();
        cluster.inject(1, Fault::Crash);
        let answer = answer(&coordinator).await.unwrap();
        let status = coordinator.status();
        assert!(
            status.health == Health::Degraded && status.covered_exchanges >= 40,
            "{status:?}"
        );
        answer
    });
}

#[test]
fn ranks_that_cannot_reach_each_other_pass_their_rows_by_the_coordinator() {
    for (kind, from_the_start) in [
        (Split::Layers, true),
        (Split::Layers, false),
        (Split::Tensor, false),
    ] {
        play(split(3, kind, None), async move |cluster| {
            from_the_start.then(|| cluster.inject(2, Fault::NoPeers));
            let coordinator = start(&cluster).await;
            let begun = begin(&coordinator).await;
            cluster.inject(2, Fault::NoPeers);
            let answer = begun.complete().await.unwrap();
            assert_eq!(
                (losses(&cluster), coordinator.status().health),
                (vec![], Health::Healthy)
            );
            answer
        });
    }
}

#[test]
fn stages_read_a_prompt_at_the_same_time() {
    let time = |ranks| {
        let mut scenario = split(ranks, Split::Layers, None);
        scenario
            .ranks
            .iter_mut()
            .for_each(|rank| rank.compute_time = seconds(1.0));
        let script = async |cluster| {
            let coordinator = start(&cluster).await;
            let answer = coordinator
                .generate(Request::new(vec![7; 2048]).max_tokens(1))
                .await
                .unwrap();
            let time = answer.complete().await.unwrap().finish.prefill_time;
            coordinator
                .status()
                .ranks
                .iter()
                .map(|rank| rank.compute_time.div_duration_f64(time))
                .fold(1.0, f64::min)
        };
        scenario.run(script).unwrap()
    };
    // On the simulated clock, each of four stages is busy for most of the prompt's time.
    assert!(time(4) > 0.75);
}

#[test]
fn a_rank_that_lacks_a_mixer_takes_experts_and_one_with_short_steps_shortens_all() {
    let mut scenario = split(3, Split::Tensor, None);
    scenario.ranks[1].lacks = vec!["attention".into()];
    scenario.ranks[2].max_rows = Some(4);
    play(scenario, async |cluster| {
        let coordinator = start(&cluster).await;
        let answer = answer(&coordinator).await.unwrap();
        let ranks = coordinator.status().ranks;
        assert_eq!(
            Vec::from_iter(ranks.iter().map(|rank| rank.backbone_bytes > 0)),
            [true, false, true]
        );
        assert!(
            ranks
                .iter()
                .all(|rank| rank.exchanges > 0 && rank.shard_bytes > 0)
        );
        answer
    });
}

#[test]
fn a_failed_read_keeps_the_working_plan_and_is_tried_again() {
    for kind in [Split::Experts, Split::Layers] {
        play(split(2, kind, None), async |cluster| {
            cluster.inject(1, Fault::Crash);
            let coordinator = start(&cluster).await;
            cluster.fail_reads(true);
            cluster.heal(1);
            sleep(seconds(20.0)).await;
            assert_eq!(coordinator.status().health, Health::Degraded);
            answer(&coordinator).await.unwrap();
            cluster.fail_reads(false);
            until_health(&coordinator, Health::Healthy).await;
            assert!(shards(&coordinator)[1] > 0);
            answer(&coordinator).await.unwrap()
        });
    }
}

#[test]
fn the_coordinators_own_pauses_count_against_nobody() {
    play(split(3, Split::Layers, None), async |cluster| {
        let coordinator = start(&cluster).await;
        let begun = begin(&coordinator).await;
        for _ in 0..6 {
            cluster.pause_coordinator(seconds(3.0)).await;
            until_health(&coordinator, Health::Healthy).await;
        }
        assert_eq!(losses(&cluster).len(), 12);
        assert!(
            !cluster
                .events()
                .iter()
                .any(|(_, event)| matches!(event, Event::RankLeftOut { .. }))
        );
        begun.complete().await.unwrap()
    });
}

#[test]
fn a_rank_that_was_left_out_returns_after_a_while_or_when_it_is_needed() {
    for is_needed in [false, true] {
        let mut scenario = Scenario::new(2);
        scenario.time_limit = seconds(1000.0);
        scenario.ranks[0].memory = if is_needed {
            model_bytes() * 3 / 4
        } else {
            1 << 40
        };
        play(scenario, async move |cluster| {
            let coordinator = start(&cluster).await;
            let mut events = coordinator.events();
            for _ in 0..4 {
                until_health(&coordinator, Health::Healthy).await;
                cluster.inject(1, Fault::Crash);
                until(|| coordinator.status().health != Health::Healthy).await;
                cluster.heal(1);
            }
            while !matches!(events.next().await, Some(Event::RankLeftOut { .. })) {}
            let left_out = cluster.now();
            until_health(&coordinator, Health::Healthy).await;
            assert_eq!(cluster.now() - left_out < seconds(60.0), is_needed);
            answer(&coordinator).await.unwrap()
        });
    }
}

#[test]
fn a_start_can_wait_for_a_rank_that_it_needs() {
    let mut scenario = Scenario::new(2);
    scenario.ranks[0].memory = model_bytes() * 3 / 4;
    play(scenario, async |cluster| {
        cluster.inject(1, Fault::Crash);
        let late = async {
            sleep(seconds(30.0)).await;
            cluster.heal(1);
        };
        let (coordinator, ()) = tokio::join!(cluster.start(tiny_model().wait_for_ranks()), late);
        answer(&coordinator.unwrap()).await.unwrap()
    });
}

#[test]
fn the_planner_predicts_a_modelled_cluster() {
    let cost = Cost {
        fixed: 0.0,
        per_byte: 1e-7,
        per_operation: 2e-8,
    };
    let run = |machines, split| {
        let cluster = ModelledCluster::new(machines, cost, seconds(1e-4), 125e6);
        cluster.run(tiny_model().split(split), 1024, 8).unwrap()
    };
    let [alone, layers, tensor] = [
        run(1, Split::Auto),
        run(2, Split::Layers),
        run(2, Split::Tensor),
    ];
    assert!(
        layers.prefill_seconds < 0.65 * alone.prefill_seconds,
        "{layers:?} {alone:?}"
    );
    assert!(
        tensor.decode_seconds < 0.65 * alone.decode_seconds,
        "{tensor:?} {alone:?}"
    );
    for run in [alone, layers, tensor] {
        let ratios = [
            run.prefill_seconds / run.predicted_prefill_seconds,
            run.decode_seconds / run.predicted_decode_seconds,
        ];
        assert!(
            ratios.iter().all(|ratio| (ratio - 1.0).abs() < 0.15),
            "{run:?}"
        );
    }
}
