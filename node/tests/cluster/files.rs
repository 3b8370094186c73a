//! Reading cluster files.

use std::{fs, time::Duration};

use partita::{Cluster, ClusterFileError, DeviceChoice, Job, RankSpec};

use crate::support::*;

fn read(site: &Site, text: &str) -> Result<Cluster, ClusterFileError> {
    fs::write(site.path("cluster.toml"), text).unwrap();
    Cluster::from_file(site.path("cluster.toml"))
}

#[test]
fn every_example_loads() {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../cluster-configs")).unwrap();
    let mut files: Vec<_> = folder.map(|file| file.unwrap().path()).collect();
    files.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "toml")
    });
    assert!(files.len() >= 4);
    for path in files {
        assert!(Cluster::from_file(path).unwrap().ranks.len() > 1);
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let site = Site::new();
    let mut tower = RankSpec::ssh("tower", "me@tower.local");
    (tower.binary, tower.share) = (Some("~/bin/partita".into()), Some(2.0));
    tower.options.device = Some(DeviceChoice::Gpu(None));
    tower.options.memory = Some(20 << 30);
    let mut expected = Cluster::new([tower, RankSpec::at("nas", "[fd00::2]:7400")]);
    (expected.timeout, expected.ports) = (Duration::from_secs(2), Some(7400..=7409));

    let clean = "timeout = \"2 s\"\nports = \"7400-7409\"\n[[rank]]\nname = \"tower\"\n\
        start = \"ssh\"\nhost = \"me@tower.local\"\nbinary = \"~/bin/partita\"\ndevice = \"gpu\"\n\
        memory = \"20 GiB\"\nshare = 2.0\n[[rank]]\nname = \"nas\"\naddress = \"[fd00::2]:7400\"\n";
    let changes = [
        ("", ""),
        ("\n", "\r\n"),
        ("timeout", "\u{feff}timeout"),
        ("20 GiB", "20gib"),
        ("\"20 GiB\"", "21_474_836_480"),
        ("\"ssh\"", "' SSH '"),
        ("gpu", "GPU"),
        ("2.0", "\"2\""),
        ("\"2 s\"", "2"),
        ("2 s", "2000MS"),
        ("0-7", "0 - 7"),
    ];
    for (old, new) in changes {
        assert_eq!(
            read(&site, &clean.replace(old, new)).unwrap(),
            expected,
            "{new}"
        );
    }
}

#[test]
fn paths_are_relative_to_the_file() {
    let site = Site::new();
    fs::create_dir_all(site.path("models/mine")).unwrap();
    let text = "model = 'models/mine'\nkeys = 'k.pem'\n[[rank]]\n\
                [job]\nkind = 'Batch'\ninput = 'in.jsonl'\noutput = '/out.jsonl'";
    let cluster = read(&site, text).unwrap();
    assert_eq!(cluster.model.as_deref(), site.path("models/mine").to_str());
    assert_eq!(cluster.keys, Some(site.path("k.pem")));
    let Some(Job::Batch { input, output, .. }) = cluster.job() else {
        panic!()
    };
    assert_eq!(
        (input, output.to_str()),
        (&site.path("in.jsonl"), Some("/out.jsonl"))
    );
    assert_eq!(
        read(&site, "model = 'owner/repo'\n[[rank]]")
            .unwrap()
            .model
            .unwrap(),
        "owner/repo"
    );
}

#[test]
fn every_flag_that_loads_a_model_is_a_key() {
    let site = Site::new();
    let help = site.command(BINARY).args(["score", "-h"]).output().unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    let section = help.split_once("Model and machines:").unwrap().1.lines();
    let flags = section.filter_map(|line| line.get(6..)?.strip_prefix("--")?.split(' ').next());
    let keys: Vec<_> = flags.map(|flag| flag.replace('-', "_")).collect();
    assert!(keys.len() > 12, "{help}");
    for key in keys.iter().filter(|&key| key != "cluster") {
        let message = read(&site, &format!("{key} = ''\n[[rank]]")).unwrap_err();
        assert!(!message.problem().contains("unknown key"), "{message}");
    }
}

#[test]
fn such_a_key_takes_effect_unless_its_flag_is_given() {
    let site = Site::new();
    site.write(&["shares = [1, 3]\ncontext = 64\ndevice = 'gpu:99'\ninvite = false"]);
    assert!(!site.run(&["plan"]).status.success());
    let plan =
        |flags: &[&str]| json(&site.run(&[&["plan", "--json", "--device", "cpu"], flags].concat()));
    let (plain, longer) = (plan(&[]), plan(&["--context", "96"]));
    assert_eq!([&plain["context"], &longer["context"]], [64, 96]);
    assert!(plain["ranks"][1]["share"].as_f64() > Some(0.7), "{plain}");
}

#[test]
fn a_mistake_names_its_line_and_the_fix() {
    let site = Site::new();
    let mistakes = [
        ("[[rank]]\ntreads = 2", 2, "did you mean `threads`?"),
        ("[[ranks]]", 1, "did you mean `rank`?"),
        ("ranks = 2\n[[rank]]", 1, "remove one"),
        ("ranks = 2000", 1, "1 to 1024"),
        ("\nshares = '1, -2'", 2, "from 0"),
        ("invite = 1\n[[rank]]", 1, "true, false"),
        ("[[rank]]\ncontext = 9", 2, "above the first table"),
        ("[rank]\nname = 'a'", 1, "[[rank]]"),
        ("[[rank]]\nmodel = 'a/b'", 2, "above the first table"),
        ("[[rank]]\nstart = 'proces'", 2, "did you mean `process`?"),
        ("\n[[rank]]\nstart = 'ssh'", 2, "`host` is missing"),
        ("[[rank]]\nhost = 'tower'", 2, "add start ="),
        (
            "[[rank]]\naddress = 'nas'\nstart = 'ssh'",
            3,
            "running already",
        ),
        ("[[rank]]\naddress = 'nas:port'", 2, "not a port"),
        ("[[rank]]\nmemory = 20", 2, "\"20 GiB\""),
        ("[[rank]]\nmemory = '1,5 GB'", 2, "not a size"),
        ("[[rank]]\nmemory = 20 GB", 2, "quotes"),
        ("[[rank]]\nthreads\u{a0}= 2", 2, "U+00A0"),
        ("[[rank]]\rthreads = 2\r", 1, "line endings"),
        ("[[rank]]\naddress = 7400", 2, "such as nas.local:7400"),
        ("[[rank]]\nthreads = 0", 2, "from 1 up"),
        ("[[rank]]\nshare = -1", 2, "from 0"),
        ("[[rank]]\nshare = nan", 2, "from 0"),
        ("[[rank]]\ndevice = 'cuda'", 2, "cpu, gpu"),
        (
            "[[rank]]\nname = 'a'\n[[rank]]\nname = 'a'",
            4,
            "rename one",
        ),
        ("timeout = '1 ms'\n[[rank]]", 1, "200ms"),
        ("version = 2\nnovelty = 1", 1, "upgrade"),
        ("[[rank]]\n[job]\nkind = 'batch'", 2, "`input` is missing"),
        (
            "[[rank]]\n[job]\nkind = 'serve'\ninput = 'a'",
            4,
            "does not apply to a server",
        ),
        (
            "[[rank]]\nstart = 'ssh'\nhost = '-oProxyCommand=x'",
            3,
            "not a host",
        ),
        (
            "[[rank]]\nstart = 'ssh'\nhost = '-v@tower'",
            3,
            "not a host",
        ),
        (
            "[[rank]]\nstart = 'ssh'\nhost = 'tower; true'",
            3,
            "not a host",
        ),
        (
            "[[rank]]\nstart = 'ssh'\nhost = 'a'\nbinary = '-c'",
            4,
            "an option",
        ),
    ];
    for (text, line, fix) in mistakes {
        let message = read(&site, text).unwrap_err().to_string();
        assert_says(&message, &format!("cluster.toml:{line}: "));
        assert_says(&message, fix);
    }
    assert_says(&log(&site.run(&["plan"])), "4 │ binary = '-c'");
    assert_says(&read(&site, "").unwrap_err().to_string(), "[[rank]]");
    assert_says(
        &read(&site, &" ".repeat(2 << 20)).unwrap_err().to_string(),
        "at most 1 MiB",
    );
    assert!(read(&site, &format!("a = {}", "[".repeat(100_000))).is_err());
}
