//! `--explain`, `--trace` and `calibrate`, and a GPU that is too small for the model.

use std::collections::BTreeSet;

use super::*;

const PROMPT: &str = "run --raw --max-tokens 3 --temperature 0 --threads 1 --prompt \
    Sphinx-of-black-quartz,judge-my-vow!Pack-my-box-with-five-dozen-liquor-jugs.How-vexingly-quick-daft-zebras-jump!";

/// A machine with a cache folder of its own.
struct Machine {
    model: TempDir,
    cache: TempDir,
}

impl Machine {
    fn new() -> Self {
        Self {
            model: checkpoint(),
            cache: TempDir::new().unwrap(),
        }
    }

    fn json(&self, command: &mut Command) -> Value {
        let output = command
            .arg("--json")
            .env("XDG_CACHE_HOME", self.cache.path())
            .output()
            .unwrap();
        serde_json::from_str(&stdout(output)).unwrap()
    }

    fn explain(&self, flags: &str) -> Value {
        self.json(&mut partita(
            self.model.path(),
            &format!("{PROMPT} --explain {flags}"),
        ))
    }

    fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = self
            .cache
            .path()
            .join("partita")
            .join(folder)
            .read_dir()
            .into_iter()
            .flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }
}

fn column(answer: &Value, key: &str) -> BTreeSet<String> {
    let rows = answer["placement"].as_array().unwrap().iter();
    rows.map(|row| row[key].as_str().unwrap().into()).collect()
}

fn is_predicted(answer: &Value) -> bool {
    answer["placement"]
        .as_array()
        .unwrap()
        .iter()
        .all(|row| row["predicted_seconds"].as_f64() > Some(0.0))
}

#[test]
fn a_profile_is_made_on_first_use_and_again_when_it_is_damaged() {
    let machine = Machine::new();
    assert!(!is_predicted(&machine.explain("--device cpu")));
    let second = machine.explain("--device cpu");
    assert!(is_predicted(&second), "{second}");
    assert_eq!(column(&second, "reason"), ["Disabled".into()].into());

    let [profile] = &machine.files("profiles")[..] else {
        panic!("one device, one profile")
    };
    fs::write(
        profile,
        fs::read_to_string(profile)
            .unwrap()
            .replace("\"per_byte\":", "\"per_byte\":1"),
    )
    .unwrap();
    assert!(!is_predicted(&machine.explain("--device cpu")));
    assert!(is_predicted(&machine.explain("--device cpu")));
}

#[test]
fn the_explanation_and_the_trace_cover_every_rank() {
    let machine = Machine::new();
    let file = machine.cache.path().join("trace.json");
    let answer = machine.explain(&format!(
        "--device cpu --ranks 3 --trace {}",
        file.display()
    ));
    assert_eq!(
        column(&answer, "rank"),
        ["0", "1", "2"].map(String::from).into()
    );
    assert!(
        answer["network_wait"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["rank"])
            .eq([&json!("1"), &json!("2")])
    );

    let trace: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let events = || {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == "X")
    };
    let rows = answer["placement"].as_array().unwrap();
    for (rank, process) in ["0", "1", "2"].into_iter().zip(1..) {
        let calls: u64 = rows
            .iter()
            .filter(|row| row["rank"] == rank)
            .flat_map(|row| row["calls"].as_u64())
            .sum();
        let laps = events().filter(|event| event["pid"] == process && event["name"] != "wait");
        assert!(calls > 0 && laps.count() as u64 == calls, "rank {rank}");
    }
    assert!(events().any(|event| event["name"] == "wait"));
    assert_refused(
        machine.model.path(),
        &format!("{PROMPT} --trace no/such/trace.json"),
        "no/such/trace.json",
    );
}

#[cfg(feature = "gpu")]
#[test]
fn real_runs_reach_every_reason_family_and_dataflow() {
    let adapters = partita::adapters();
    if adapters.is_empty() {
        return assert!(
            std::env::var_os("PARTITA_REQUIRE_GPU").is_none(),
            "no GPU adapter was found"
        );
    }
    let (machine, small) = (
        Machine::new(),
        "--device gpu --gpu-memory 560KiB --context 128",
    );
    let mut answers = vec![machine.explain("--device cpu"), machine.explain(small)];
    assert!(
        column(&answers[1], "reason").contains("Threshold"),
        "{}",
        answers[1]
    );
    assert_eq!(machine.files("usage").len(), 1);

    let mut calibrate = Command::new(env!("CARGO_BIN_EXE_partita"));
    let devices = machine.json(calibrate.args("calibrate --threads 1 --formats bf16".split(' ')));
    let families = devices["devices"][1]["costs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["family"].to_string());
    assert_eq!(BTreeSet::from_iter(families).len(), 8);
    answers.extend([small, "--device gpu --gpu-memory 150KiB"].map(|flags| machine.explain(flags)));
    assert!(
        is_predicted(&answers[2]) && column(&answers[2], "reason").contains("ProfileModel"),
        "{}",
        answers[2]
    );

    let all = |key| {
        answers
            .iter()
            .flat_map(|answer| column(answer, key))
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(
        ["reason", "dataflow", "device"].map(|key| all(key).len()),
        [6, 2, 2],
        "{:?}",
        all("reason")
    );
    assert_eq!(all("family").len(), 8, "{:?}", all("family"));
    if adapters.iter().all(|adapter| adapter.software) {
        assert_eq!(
            column(&machine.explain("--ranks 1"), "reason"),
            ["Disabled".into()].into()
        );
    }
}
