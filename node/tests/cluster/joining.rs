//! Machines that join with a code. Each coordinator listens on loopback alone, and so announces nothing.

use std::{
    fs,
    net::UdpSocket,
    os::unix::fs::PermissionsExt,
    process::Output,
    sync::{Arc, OnceLock},
    time::Duration,
};

use partita::{Builder, Coordinator, Health, JoinedMachines, RankState};

use crate::support::*;

/// Each test has a `port` of its own, since its coordinator must find it free again.
fn coordinator_site(port: u16, split: &str, ranks: &str) -> Site {
    let site = Site::new();
    let settings =
        format!("split = '{split}'\ninterface = '127.0.0.1'\nports = {port}\ntimeout = 20");
    site.write(&[&settings, ranks]);
    site
}

fn machines(site: &Site) -> JoinedMachines {
    JoinedMachines::new(Some(&site.path(".config/partita"))).unwrap()
}

fn remembering(site: &Site) -> Builder {
    site.builder().joined_machines(machines(site))
}

async fn inviting(site: &Site) -> (Coordinator, String) {
    let code = Arc::new(OnceLock::new());
    let shown = code.clone();
    let builder = remembering(site).invite(move |it| shown.set(it.code.clone()).unwrap());
    (builder.start().await.unwrap(), code.get().unwrap().clone())
}

const JOIN: [&str; 7] = ["join", "--threads", "1", "--device", "cpu", "--share", "1"];

fn join(machine: &Site, arguments: &[&str]) -> Process {
    machine.spawn(machine.command(BINARY).args(JOIN).args(arguments), "log")
}

fn run(site: &Site, arguments: &[&str]) -> Output {
    site.command(BINARY).args(arguments).output().unwrap()
}

#[track_caller]
fn assert_refused(machine: &Site, code: &str, cause: &str) {
    let output = run(machine, &[&JOIN[..], &[code]].concat());
    assert_eq!(output.status.code(), Some(1), "{}", log(&output));
    assert_says(&log(&output), cause);
}

async fn until_all_work(coordinator: &Coordinator, ranks: usize) {
    eventually("all hold weights", || {
        let status = coordinator.status();
        let holders = status.ranks.iter().filter(|rank| rank.shard_bytes > 0);
        status.health == Health::Healthy && holders.count() == ranks
    })
    .await;
    assert_all_work(coordinator).await;
}

async fn two_join_an_answer_and_one_leaves(port: u16, split: &str) {
    let (site, homes) = (
        coordinator_site(port, split, HERE),
        [Site::new(), Site::new()],
    );
    let (coordinator, code) = inviting(&site).await;
    let answer = LongAnswer::begin(&coordinator).await;
    let mut first = join(&homes[0], &[&code, "--name", "pc", "--checkpoint", "off"]);
    until_it_computes(&coordinator, "pc").await;
    let _second = join(&homes[1], &[&code, "--name", "pc"]);
    until_it_computes(&coordinator, "pc-2").await;

    assert!(named(&coordinator, "pc").unwrap().shard_bytes > 0);
    signal(first.0.id(), "TERM");
    assert!(first.ended().await, "{}", homes[0].read("log"));
    assert_eq!(named(&coordinator, "pc").unwrap().state, RankState::Absent);
    until_it_computes(&coordinator, "pc-2").await;
    answer.assert_undisturbed(3).await;
}

#[tokio::test]
async fn experts_move_to_machines_that_join_and_from_one_that_leaves() {
    two_join_an_answer_and_one_leaves(27401, "experts").await;
}

#[tokio::test]
async fn heads_move_too_and_the_answer_keeps_its_cache() {
    two_join_an_answer_and_one_leaves(27402, "tensor").await;
}

#[tokio::test]
async fn a_machine_comes_back_after_a_restart_of_either_side() {
    // This coordinator has no rank of its own, so its address lies between those of its ranks.
    let home = Site::new();
    let site = coordinator_site(27403, "layers", &(home.process("child") + "ports = 27410"));
    assert_refused(&home, "", "has joined no cluster");
    let (coordinator, code) = inviting(&site).await;
    let machine = join(&home, &[&code, "--name", "pc"]);
    until_all_work(&coordinator, 2).await;

    drop(machine);
    let _machine = join(&home, &[]);
    eventually("it was lost", || coordinator.status().failovers > 0).await;
    until_all_work(&coordinator, 2).await;

    coordinator.shutdown().await;
    let coordinator = remembering(&site).start().await.unwrap();
    until_all_work(&coordinator, 2).await;
    assert_eq!(machines(&site).names().unwrap(), ["pc"]);
    assert_refused(&Site::new(), &code, "has expired with an earlier job");
    for file in [
        site.path(".config/partita/coordinator.json"),
        home.path(".config/partita/joined/1.json"),
    ] {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test]
async fn one_machine_is_revoked_and_the_other_stays() {
    // Both machines have the same home folder.
    let (site, home) = (coordinator_site(27404, "tensor", HERE), Site::new());
    let (coordinator, code) = inviting(&site).await;
    let _kept = join(&home, &[&code, "--name", "kept"]);
    until_all_work(&coordinator, 2).await;
    let mut revoked = join(&home, &[&code, "--name", "revoked"]);
    until_all_work(&coordinator, 3).await;

    assert_says(
        &log(&run(&site, &["revoke", "other"])),
        "these have: kept, revoked",
    );
    assert!(run(&site, &["revoke", "revoked"]).status.success());
    assert!(!revoked.ended().await);
    assert_says(&home.read("log"), "this machine was revoked");
    assert_refused(&home, &code, "has expired");
    until_all_work(&coordinator, 2).await;
    assert_eq!(coordinator.status().failovers, 1);

    let line = String::from_utf8(run(&site, &["invite"]).stdout).unwrap();
    let _again = join(&home, &[line.strip_prefix("partita join ").unwrap()]);
    until_all_work(&coordinator, 3).await;
}

#[tokio::test]
async fn nothing_listens_uninvited_and_a_bad_code_gets_a_message() {
    let (site, home) = (coordinator_site(27405, "experts", HERE), Site::new());
    let is_listening = || UdpSocket::bind("127.0.0.1:27405").is_err();
    let uninvited = remembering(&site).start().await.unwrap();
    assert!(!is_listening());
    assert_says(&log(&run(&site, &["invite"])), "start one with --invite");
    drop(uninvited);

    let (coordinator, code) = inviting(&site).await;
    assert!(is_listening());
    assert_refused(&home, &code[1..], "wrong or incomplete");
    let brief = machines(&site).invite(Duration::ZERO).unwrap();
    assert_refused(&home, &brief.code, "the code has expired");
    assert_eq!(coordinator.status().ranks.len(), 1);
    coordinator.shutdown().await;

    let other_site = coordinator_site(27405, "experts", HERE);
    let (other, _) = inviting(&other_site).await;
    assert_refused(&home, &code, "another coordinator than the code's");
    assert_eq!(other.status().ranks.len(), 1);

    let file = site.path(".config/partita/coordinator.json");
    let newer = fs::read_to_string(&file)
        .unwrap()
        .replace("\"format\": 1", "\"format\": 2");
    fs::write(file, newer).unwrap();
    assert_says(&log(&run(&site, &["revoke", "pc"])), "has format 2");
}

#[tokio::test]
async fn a_model_that_is_too_large_waits_and_the_code_is_in_no_log() {
    let (site, home) = (
        coordinator_site(27406, "experts", "[[rank]]\nmemory = '50 KB'"),
        Site::new(),
    );
    let mut command = site.partita(&SCORE);
    let mut job = site.spawn(command.arg("--invite").env("RUST_LOG", "trace"), "log");
    let code = site.word_after("log", "partita join ").await;
    site.word_after("log", "waiting for a rank").await;
    for phrase in ["rank 0 has 48.8 KiB", "KiB short", "add a machine"] {
        assert_says(&site.read("log"), phrase);
    }
    let mut command = home.command(BINARY);
    command.args(&JOIN[..5]).arg(&code).env("RUST_LOG", "trace");
    let _machine = home.spawn(&mut command, "log");
    assert!(job.ended().await, "{}", site.read("log"));
    assert_says(&site.read("log"), "\"perplexity\"");
    let texts = [
        site.read("log"),
        home.read("log"),
        site.read(".config/partita/coordinator.json"),
    ];
    assert_eq!(
        texts.map(|text| text.matches(&code[28..50]).count()),
        [1, 0, 0]
    );
}

#[tokio::test]
async fn doctor_and_plan_report_on_the_machines_of_a_running_job() {
    let (site, home) = (coordinator_site(27407, "layers", HERE), Site::new());
    let _job = site.spawn(site.serve().arg("--invite"), "log");
    let code = site.word_after("log", "partita join ").await;
    let _machine = join(&home, &[&code, "--name", "pc"]);
    site.word_after("log", "rank pc holds").await;
    let doctor = || json(&site.run(&["doctor", "--json"]));
    eventually("it is in the report", || {
        doctor()["ranks"][1]["round_trip_seconds"].is_f64()
    })
    .await;
    assert!(doctor()["ranks"][1]["running_job"].is_string());
    let plan = json(&site.run(&["plan", "--json"]));
    assert!(
        plan["running_job"].is_string() && plan["stages"][1]["ranks"][0] == "pc",
        "{plan}"
    );
}
