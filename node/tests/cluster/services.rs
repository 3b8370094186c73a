//! A real sshd, a real Slurm and network namespaces. They run if `PARTITA_SERVICES` names the folder
//! that `.ci/services` prints, and then none is skipped.

use std::{
    fs,
    io::Write,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{support::*, survival};

const CLUSTER: [&str; 2] = ["--cluster", "cluster.toml"];

fn services() -> Option<PathBuf> {
    let folder = std::env::var_os("PARTITA_SERVICES").map(PathBuf::from);
    if folder.is_none() {
        // Past the harness, which would hide it.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "{test} is skipped: see .ci/services");
    }
    folder
}

fn over_ssh(services: &Path, name: &str, binary: &str) -> String {
    let config = services.join("ssh_config");
    format!(
        "[[rank]]\nname = {name:?}\nstart = 'ssh'\nhost = 'localhost'\nshare = 1\n\
         ssh_config = {config:?}\nbinary = {binary:?}\n"
    )
}

#[tokio::test]
async fn an_ssh_rank_computes_is_restarted_and_ends_with_its_coordinator() {
    let Some(services) = services() else { return };
    let site = Site::new();
    site.write(&[HERE, &over_ssh(&services, &site.name("a"), BINARY)]);
    let coordinator = site.builder().start().await.unwrap();
    assert_says(
        &survival::survive(&coordinator, 1, "KILL").await,
        "its ssh process has ended",
    );
    coordinator.shutdown().await;

    site.write(&[
        "timeout = '10 min'",
        HERE,
        &over_ssh(&services, &site.name("b"), BINARY),
    ]);
    survival::assert_ends_with_coordinator(&site, &site.name("b")).await;
    eventually("the first ends", || pid(&site.name("a")).is_none()).await;
}

#[test]
fn names_and_paths_stay_text_over_ssh() {
    let Some(services) = services() else { return };
    let (site, home) = (
        Site::new(),
        tempfile::tempdir_in(services.join("home")).unwrap(),
    );
    let odd = "it's a \"$(echo name)\"; `true` *";
    symlink(BINARY, home.path().join(odd)).unwrap();
    let binary = format!("~/{}/{odd}", home.path().file_name().unwrap().display());
    site.write(&[HERE, &over_ssh(&services, &format!("--{odd}"), &binary)]);
    assert_scored_together(&site.run(&SCORE), 2);

    site.write(&[HERE, &over_ssh(&services, "a", "~/nothing")]);
    assert_says(&log(&site.run(&SCORE)), "install partita there");
}

fn slurm(site: &Site, services: &Path, program: &str) -> Command {
    let mut command = site.command(program);
    command
        .env("SLURM_CONF", services.join("slurm.conf"))
        .args(["--nodes=1", "--exclusive"]);
    command
}

#[test]
fn slurm_starts_a_rank_on_each_node_or_socket() {
    let Some(services) = services() else { return };
    let site = Site::new();
    for (per, first) in [("node", "n-0"), ("socket", "n-0.0")] {
        site.write(&[
            HERE,
            &format!("[[rank]]\nname = 'n'\nstart = 'slurm'\nshare = 1\nper = '{per}'"),
        ]);
        let mut salloc = slurm(&site, &services, "salloc");
        let output = salloc
            .arg(BINARY)
            .args(SCORE)
            .args(CLUSTER)
            .output()
            .unwrap();
        let ranks = json(&output)["ranks"].as_array().unwrap().len();
        assert_eq!(
            assert_scored_together(&output, ranks)["ranks"][1]["name"],
            first
        );
    }
    let outside = site
        .partita(&SCORE)
        .env_remove("SLURM_JOB_NUM_NODES")
        .output()
        .unwrap();
    assert_says(&log(&outside), "run under sbatch or salloc");
}

#[tokio::test]
async fn a_slurm_rank_is_restarted_and_ends_with_its_coordinator() {
    let Some(services) = services() else { return };
    let site = Site::new();
    site.write(&[HERE, &site.process("n").replace("process", "slurm")]);
    // The allocation outlasts the coordinator, so that it is not Slurm that ends the rank.
    let script = r#"RUST_LOG=partita=info "$@" 2>log & echo $! >pid; cat"#;
    let mut salloc = slurm(&site, &services, "salloc");
    salloc
        .args([
            "sh", "-c", script, "sh", BINARY, "bench", "--repeat", "1000000",
        ])
        .args(CLUSTER);
    let mut allocation = salloc.stdin(std::process::Stdio::piped()).spawn().unwrap();
    let read = |name| fs::read_to_string(site.path(name)).unwrap_or_default();
    let name = site.name("n") + "-0";

    let joins = || read("log").matches(&format!("{name} has joined")).count();
    eventually("it joins", || joins() == 1).await;
    signal(pid(&name).unwrap(), "KILL");
    eventually("it joins again", || joins() == 2).await;
    signal(read("pid").trim().parse().unwrap(), "KILL");
    eventually("it ends", || pid(&name).is_none()).await;
    allocation.wait().unwrap();
}

#[test]
fn a_rank_computes_across_network_namespaces() {
    let Some(_) = services() else { return };
    let site = Site::new();
    partita::create_keys(site.path("keys.pem")).unwrap();
    let far = "[[rank]]\naddress = '10.7.0.2'\nshare = 1";
    site.write(&["keys = 'keys.pem'\ninterface = 'near'", HERE, far]);
    let mut command = site.command("unshare");
    command.args([
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        include_str!("namespaces.sh"),
        "sh",
    ]);
    assert_scored_together(
        &command
            .arg(BINARY)
            .args(SCORE)
            .args(CLUSTER)
            .output()
            .unwrap(),
        2,
    );
}

#[test]
fn a_machine_finds_its_coordinator_at_a_new_address() {
    let Some(_) = services() else { return };
    let site = Site::new();
    site.write(&["split = 'layers'", HERE]);
    let mut command = site.command("timeout");
    command.args(["120", "unshare", "--map-root-user", "--net", "sh", "-c"]);
    command.args([include_str!("moving.sh"), "sh", BINARY]);
    command.args(site.served_model());
    command.args(["--listen", "0.0.0.0:8080", "--threads", "1"]);
    let output = command.args(CLUSTER).output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        log(&output),
        site.read("machine.log")
    );
    let said = String::from_utf8_lossy(&output.stdout);
    assert_says(&said, "joined the cluster at 10.7.0.1:7401 as far");
    assert_says(&said, "joined the cluster at 10.7.0.9:7401 as far");
}
