//! `init`, `plan` and `doctor`.

use std::{fs, net::UdpSocket, os::unix::fs::PermissionsExt};

use crate::support::*;

#[test]
fn init_writes_a_working_file_and_private_keys_once() {
    let site = Site::new();
    let init = || {
        json(
            &site
                .command(BINARY)
                .args(["init", "--json"])
                .output()
                .unwrap(),
        )
    };
    assert_eq!(init()["keys_are_new"], true);
    let keys = site.path(".config/partita/keys.pem");
    assert_eq!(
        fs::metadata(&keys).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(json(&site.run(&["doctor", "--json"]))["healthy"], true);

    let (_rank, address) = site.listen("127.0.0.1:0", ".config/partita/keys.pem");
    site.write(&[&format!("[[rank]]\naddress = '{address}'")]);
    let again = init();
    assert_eq!(
        [&again["keys_are_new"], &again["file_is_new"]],
        [false, false]
    );
    assert!(assert_scored_together(&site.run(&SCORE), 1)["ranks"][0]["shard_bytes"] != 0);
}

#[test]
fn plan_shows_what_a_start_does_and_sends_no_weights() {
    let site = Site::new();
    site.write(&[
        "[[rank]]\nmemory = '150 KiB'",
        "[[rank]]\nstart = 'process'\nmemory = '300KiB'",
    ]);
    let plan = json(&site.run(&["plan", "--json"]));
    assert!(!site.path("cache/weights").exists());
    assert!(plan["kv_bytes"].as_u64() > Some(0) && plan["decode_seconds"].as_f64() > Some(0.0));
    let held = |report: &serde_json::Value| {
        [0, 1].map(|seat| report["ranks"][seat]["shard_bytes"].as_u64().unwrap())
    };
    for [own, child] in [
        held(&plan),
        held(&assert_scored_together(&site.run(&SCORE), 2)),
    ] {
        assert!(own <= 150 << 10 && child <= 300 << 10);
        assert_eq!(plan["sharded_bytes"], own + child);
    }
    assert_eq!(plan["ranks"][1]["fits_whole_model"], false);

    site.write(&[HERE, &site.process("a")]);
    assert_says(
        &String::from_utf8_lossy(&site.run(&["plan"]).stdout),
        "batch --shard",
    );
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_the_shortfall() {
    let site = Site::new();
    site.write(&[
        "[[rank]]\nmemory = '100 KiB'",
        "[[rank]]\nstart = 'process'\nmemory = '200KiB'",
    ]);
    for command in [&["plan"][..], &SCORE] {
        let output = site.run(command);
        assert_eq!(output.status.code(), Some(1));
        assert_says(&log(&output), "72.0 KiB short");
    }
}

#[test]
fn doctor_measures_links_and_names_a_blocked_port() {
    let (site, deaf) = (Site::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    partita::create_keys(site.path("keys.pem")).unwrap();
    let blocked = format!("[[rank]]\naddress = '{}'", deaf.local_addr().unwrap());
    site.write(&["keys = 'keys.pem'", &site.process("a"), &blocked]);
    let output = site.run(&["doctor", "--json", "--model", "./needs-none"]);
    assert_eq!(output.status.code(), Some(1));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["ranks"][0]["version"], env!("CARGO_PKG_VERSION"));
    for figure in ["free_memory", "round_trip_seconds", "link_bytes_per_second"] {
        assert!(report["ranks"][0][figure].as_f64() > Some(0.0), "{report}");
    }
    assert_says(
        report["ranks"][1]["problem"].as_str().unwrap(),
        "open that UDP port",
    );
}

#[test]
fn a_started_rank_keeps_to_its_ports() {
    let (site, taken) = (Site::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port();
    site.write(&[&format!("ports = {port}"), HERE, &site.process("a")]);
    assert_says(
        &log(&site.run(&SCORE)),
        &format!("cannot open a UDP socket on 127.0.0.1:{port}"),
    );
    drop(taken);
    assert_scored_together(&site.run(&SCORE), 2);
}
