//! Whole runs drawn from seeds.

use std::{env, ops::Range};

use partita::simulation::{Report, Scenario};

/// `PARTITA_SEEDS` is one seed, such as `17`, or a range, such as `0..10000`.
fn seeds() -> Range<u64> {
    let Ok(text) = env::var("PARTITA_SEEDS") else {
        return 0..200;
    };
    let number = |text: &str| {
        text.trim()
            .parse()
            .expect("PARTITA_SEEDS is N or FIRST..END")
    };
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn every_seed_ends_with_the_answer_of_one_rank() {
    let (mut failed, mut losses, mut covered, mut deviation) = (Vec::new(), 0, 0, 0.0f32);
    let runs = seeds().count() as u64;
    assert!(runs > 0, "PARTITA_SEEDS names no seed");
    for seed in seeds() {
        match Scenario::from_seed(seed).check() {
            Ok(report) => {
                losses += report.status.failovers;
                covered += u64::from(report.status.covered_exchanges > 0);
                deviation = deviation.max(report.deviation);
            }
            Err(failure) => {
                println!("{failure}\nreplay it with PARTITA_SEEDS={seed}\n");
                failed.push(seed);
            }
        }
    }
    println!("{runs} seeds, {losses} losses, {covered} runs with cover, off by {deviation:e}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    assert!(
        runs < 100 || covered > runs * 3 / 4,
        "too few of the lost ranks held work"
    );
}

#[test]
fn a_seed_replays_packet_for_packet() {
    let facts = |Report {
                     fingerprint,
                     story,
                     answers,
                     status,
                     ..
                 }| { (fingerprint, story, answers, format!("{status:?}")) };
    let run = |seed| facts(Scenario::from_seed(seed).check().unwrap());
    let first: Vec<_> = (1000..1012).map(run).collect();
    assert!(first.windows(2).all(|pair| pair[0].0 != pair[1].0));
    for (seed, first) in (1000..).zip(first) {
        assert_eq!(run(seed), first, "seed {seed}");
    }
}

#[test]
fn sixty_four_ranks_survive_their_faults() {
    let mut scenario = Scenario::new(64);
    (scenario.seed, scenario.network) = (3, Scenario::from_seed(3).network);
    let status = scenario.check().unwrap().status;
    assert!(
        status
            .ranks
            .iter()
            .all(|rank| rank.exchanges > 0 && rank.shard_bytes > 0)
    );
    assert!(
        status.failovers > 1 && status.covered_exchanges > 0,
        "{status:?}"
    );
}

#[test]
fn a_hang_is_a_failure_that_names_its_seed() {
    let mut scenario = Scenario::from_seed(41);
    scenario.time_limit = std::time::Duration::from_secs(3);
    let failure = scenario
        .run(async |_| std::future::pending::<()>().await)
        .unwrap_err();
    assert!(failure.to_string().starts_with("seed 41: it has hung"));
}
