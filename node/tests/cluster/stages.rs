//! Stages and groups of real processes, and the health of a job in trouble.

use std::{fs, time::Duration};

use partita::{Coordinator, Health, RankState};

use crate::{support::*, survival::survive};

async fn three_ranks(site: &Site, split: &str) -> Coordinator {
    site.write(&[
        &format!("split = '{split}'"),
        HERE,
        &site.process("a"),
        &site.process("b"),
    ]);
    site.builder().start().await.unwrap()
}

#[tokio::test]
async fn a_killed_or_frozen_stage_loses_no_token() {
    let site = Site::new();
    site.write(&["split = 'layers'", HERE, &site.process("a")]);
    let coordinator = site.builder().start().await.unwrap();
    assert!(rank(&coordinator, 1).backbone_bytes > 0);
    for blow in ["KILL", "STOP"] {
        survive(&coordinator, 1, blow).await;
    }
}

#[tokio::test]
async fn a_killed_or_frozen_member_of_a_group_loses_no_token() {
    let site = Site::new();
    let coordinator = three_ranks(&site, "tensor").await;
    assert!(rank(&coordinator, 2).backbone_bytes > 0);
    survive(&coordinator, 1, "KILL").await;
    survive(&coordinator, 2, "STOP").await;
}

#[test]
fn plan_shows_the_stages_and_doctor_the_links_between_ranks() {
    let site = Site::new();
    site.write(&["split = 'layers'", &site.process("a"), &site.process("b")]);
    assert_scored_together(&site.run(&SCORE), 2);
    let plan = json(&site.run(&["plan", "--json"]));
    let stage = |first, name| serde_json::json!({"first_layer": first, "layers": 1, "split": "layers", "ranks": [site.name(name)]});
    assert_eq!(
        plan["stages"],
        serde_json::json!([stage(0, "a"), stage(1, "b")])
    );
    assert!(
        plan["alone_decode_seconds"].as_f64().unwrap() < plan["decode_seconds"].as_f64().unwrap()
    );
    assert_says(plan["gain"].as_str().unwrap(), "times as fast as rank");
    assert_eq!(
        json(&site.run(&["plan", "--json", "--split", "tensor"]))["stages"][0]["split"],
        "tensor"
    );
    assert_says(
        &log(&site.run(&["plan", "--stages", "3"])),
        "1 to 2 stages, not 3",
    );

    let link = &json(&site.run(&["doctor", "--json"]))["ranks"][0]["peers"][0];
    assert!(
        link["name"] == site.name("b") && link["round_trip_seconds"].as_f64() > Some(0.0),
        "{link}"
    );
}

#[test]
fn only_plan_counts_on_a_machine_that_is_described() {
    let site = Site::new();
    let dream = "[[rank]]\nname = 'dream'\nstart = 'described'\nmemory = '64 GiB'\n\
                 bandwidth = '600 GB/s'\ngflops = 9000\nlink = '10 Gbit/s'\nround_trip = '50 us'";
    site.write(&["[[rank]]\nname = 'here'", dream]);
    let plan = json(&site.run(&["plan", "--json", "--split", "layers"]));
    assert_eq!(plan["stages"][1]["ranks"], serde_json::json!(["dream"]));
    assert_says(&log(&site.run(&SCORE)), "rank dream is only described");
    assert_scored_together(&site.run(&SCORE), 0);
}

#[test]
fn a_rank_is_bound_to_its_numa_node_or_told_which_there_are() {
    let Some(node) = partita::numa_nodes().pop() else {
        return eprintln!("skipped: this machine lists no NUMA nodes");
    };
    let site = Site::new();
    site.write(&[
        &format!("{HERE}numa = {node}"),
        &format!("{}numa = {node}", site.process("a")),
    ]);
    assert_scored_together(&site.run(&SCORE), 2);
    site.write(&[&format!("{HERE}numa = 999")]);
    assert_says(
        &log(&site.run(&SCORE)),
        "cannot bind a rank to NUMA node 999",
    );
}

#[tokio::test]
async fn clean_stops_count_against_nobody() {
    let site = Site::new();
    let (mut process, address) = site.listen("127.0.0.1:0", "keys.pem");
    site.write_with(address);
    let coordinator = site.builder().start().await.unwrap();
    for _ in 0..5 {
        signal(process.0.id(), "TERM");
        eventually("it is gone", || {
            rank(&coordinator, 1).state != RankState::Present
        })
        .await;
        assert_eq!(rank(&coordinator, 1).state, RankState::Absent);
        process.0.wait().unwrap();
        process = site.listen(&address.to_string(), "keys.pem").0;
        eventually("it is back", || {
            coordinator.status().health == Health::Healthy
        })
        .await;
    }
    assert_all_work(&coordinator).await;
}

#[tokio::test]
async fn a_slow_constraint_costs_no_rank_its_place() {
    let site = Site::new();
    site.write(&[HERE, &site.process("a")]);
    let coordinator = site.builder().start().await.unwrap();
    assert_answers(&coordinator, || std::thread::sleep(Duration::from_secs(4))).await;
    assert_all_work(&coordinator).await;
    assert_eq!(coordinator.status().failovers, 0);
}

#[tokio::test]
async fn health_tells_of_a_truncated_checkpoint_without_any_request() {
    let site = Site::new();
    let file = site.path("model.gguf");
    fs::copy(format!("{MODEL}/model.gguf"), &file).unwrap();
    let coordinator = Coordinator::builder()
        .model(file.to_str().unwrap())
        .threads(1)
        .start()
        .await
        .unwrap();
    answer(&coordinator, || ()).await.unwrap();
    fs::File::options()
        .write(true)
        .open(&file)
        .unwrap()
        .set_len(100)
        .unwrap();
    eventually("it is unavailable", || {
        coordinator.status().health == Health::Unavailable
    })
    .await;
    assert_says(&coordinator.status().problem.unwrap(), "model.gguf");
    assert_says(
        &answer(&coordinator, || ()).await.unwrap_err().to_string(),
        "model.gguf",
    );
}
