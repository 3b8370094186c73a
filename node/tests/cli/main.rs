//! The `partita` command as a user runs it, on tiny checkpoints.

mod answers;
mod placement;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny/granitemoe")
}

/// The tiny model, with one token for each printable ASCII character.
fn checkpoint() -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture().join(file), folder.path().join(file)).unwrap();
    }
    let characters = ('!'..='~').chain(['Ġ', 'Ċ']);
    let vocab: serde_json::Map<_, _> = characters
        .zip(0..)
        .map(|(c, id)| (c.into(), id.into()))
        .collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes, "model": model});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}

fn partita(model: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_partita"));
    command
        .args(arguments.split(' '))
        .arg("--model")
        .arg(model)
        .env_remove("RUST_LOG");
    command
}

fn stdout(
    Output {
        status,
        stdout,
        stderr,
    }: Output,
) -> String {
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn object(model: &Path, arguments: &str) -> Value {
    serde_json::from_str(&stdout(
        partita(model, arguments).arg("--json").output().unwrap(),
    ))
    .unwrap()
}

#[track_caller]
fn assert_refused(model: &Path, arguments: &str, cause: &str) {
    let output = partita(model, arguments).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{arguments}: {:?} {message}",
        output.status
    );
    assert!(
        message.contains(cause) && !message.contains("panicked"),
        "{arguments}: {message}"
    );
    assert!(output.stdout.is_empty());
}

#[test]
fn run_streams_what_its_json_says() {
    let (model, arguments) = (
        checkpoint(),
        "run --prompt Why? --max-tokens 12 --seed 3 --ranks 3",
    );
    let answer = object(model.path(), arguments);
    let streamed = stdout(partita(model.path(), arguments).output().unwrap());
    assert_eq!(streamed, format!("{}\n", answer["text"].as_str().unwrap()));
    assert_eq!(
        answer["prompt_ids"].as_array().unwrap().len(),
        "user: Why?;".len()
    );
    assert_eq!(answer["token_ids"].as_array().unwrap().len(), 12);
    assert_eq!(answer["finish_reason"], "length");
    assert!(
        answer["ranks"]
            .as_array()
            .unwrap()
            .iter()
            .all(|rank| rank["exchanges"].as_u64() > Some(0))
    );
    assert_eq!(
        object(model.path(), "run --prompt !# --raw --max-tokens 1")["prompt_ids"],
        json!([0, 2])
    );
}

#[test]
fn chat_answers_each_line_and_forgets_on_request() {
    let model = checkpoint();
    let mut command = partita(
        model.path(),
        "chat --max-tokens 6 --temperature 1.5 --stop \n",
    );
    let mut chat = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    chat.stdin
        .take()
        .unwrap()
        .write_all(b"Hi\r\nAnd?\n/clear\nHi\n")
        .unwrap();
    let said = stdout(chat.wait_with_output().unwrap());
    let replies: Vec<_> = said.lines().collect();
    assert!(
        replies.len() == 3 && replies[0] == replies[2] && !replies[0].is_empty(),
        "{said}"
    );
}

#[test]
fn score_reads_a_file_the_same_however_it_was_saved() {
    let model = checkpoint();
    let score = |bytes: &str| {
        let file = model.path().join("text.txt");
        fs::write(&file, bytes).unwrap();
        object(
            model.path(),
            &format!("score --text-file {}", file.display()),
        )
    };
    let clean = score("a b\nc");
    assert_eq!(clean["logprobs"].as_array().unwrap().len(), 4);
    assert_eq!(clean["logprobs"], score("\u{feff}a b\r\nc")["logprobs"]);
    assert_eq!(
        clean["logprobs"],
        object(&fixture(), "score --token-ids 64,94,65,95,66")["logprobs"]
    );
}

#[test]
fn bench_needs_only_a_config_for_random_weights() {
    let model = checkpoint();
    fs::remove_file(model.path().join("model.safetensors")).unwrap();
    let speeds = object(
        model.path(),
        "bench --random-weights --sequences 2 --repeat 1 --ranks 2",
    );
    assert!(speeds["prefill_tokens_per_second"].as_f64() > Some(0.0));
    assert!(speeds["decode_tokens_per_second"].as_f64() > Some(0.0));
}

#[test]
fn more_machines_are_predicted_to_gain_more_on_a_faster_network() {
    let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/configs/granite-1b-a400m");
    let arguments =
        "plan --scale --random-weights --threads 1 --machine 1,20 --machine-memory 1GiB";
    let cells = object(&model, arguments)["scale"]
        .as_array()
        .unwrap()
        .clone();
    assert!(
        cells
            .iter()
            .all(|it| it["fits"] == (it["ranks"].as_u64() > Some(2)))
    );
    let eight: Vec<_> = cells.iter().filter(|it| it["ranks"] == 8).collect();
    let speeds: Vec<_> = eight
        .iter()
        .flat_map(|it| it["decode_tokens_per_second"].as_f64())
        .collect();
    assert!(
        speeds.len() == 4 && speeds.is_sorted() && speeds[0] < speeds[3],
        "{speeds:?}"
    );
    assert_eq!(eight[3]["split"], "tensor");
    // Its width of 43 divides by nothing.
    let odd = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny/llama");
    assert_eq!(
        object(&odd, "plan --scale --threads 1")["scale"][27]["fits"],
        true
    );
}

#[test]
fn a_context_that_the_cache_cannot_hold_is_not_cut_silently() {
    let arguments = "run --prompt Why? --max-tokens 1 --stop -x --context 400 --kv-memory 16KiB";
    let output = partita(checkpoint().path(), arguments).output().unwrap();
    let warning = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && warning.contains("of 400 tokens"),
        "{warning}"
    );
}

#[test]
fn rust_log_shows_the_spans() {
    let mut command = partita(&fixture(), "score --token-ids 1,2 --ranks 2");
    let log = String::from_utf8(
        command
            .env("RUST_LOG", "partita=debug")
            .output()
            .unwrap()
            .stderr,
    )
    .unwrap();
    assert!(
        ["load", "step{", "layer{", "exchange{"]
            .iter()
            .all(|span| log.contains(span)),
        "{log}"
    );
}

#[test]
fn bad_input_gets_a_message_that_names_the_cause() {
    let model = checkpoint();
    for (arguments, cause) in [
        ("score --token-ids 1,96", "token id 96"),
        ("score --token-ids 1,-4", "`-4` is not a token id"),
        ("score --token-ids ,", "empty"),
        ("score --text-file nowhere.txt", "nowhere.txt"),
        (
            "run --prompt Hello --context 5",
            "the context has room for 4",
        ),
        ("run --prompt Hello --context 0", "the context must be"),
        ("run --prompt Hello --kv-format q4", "use f16 or q8"),
        ("run --prompt Hello --ranks 0", "ranks"),
        ("run --prompt Hello --threads 0", "thread"),
        ("run --prompt Hello --chunk 0", "chunk"),
        ("run --prompt Hello --kv-memory 1KB", "KV memory"),
        ("run --prompt Hello --kv-memory 20", "as in 20GiB"),
        ("run --prompt Hello --gpu-memory 1.5", "as in 1.5GiB"),
        ("run --prompt Hello --temperature -1", "temperature"),
        ("run --prompt Hello --device tpu", "`tpu` is not a device"),
    ] {
        assert_refused(model.path(), arguments, cause);
    }
    assert_refused(&fixture(), "run --prompt Hello", "no tokenizer");
    assert_refused(
        Path::new("./no/such/folder"),
        "run --prompt Hello",
        "no/such/folder",
    );

    let weights = model.path().join("model.safetensors");
    fs::write(&weights, &fs::read(&weights).unwrap()[..100_000]).unwrap();
    assert_refused(model.path(), "score --token-ids 1,2", "model.safetensors");
    fs::write(
        model.path().join("config.json"),
        r#"{"model_type": "abacus"}"#,
    )
    .unwrap();
    assert_refused(model.path(), "score --token-ids 1,2", "abacus");
}

#[cfg(all(feature = "gpu", target_os = "linux"))]
#[test]
fn without_an_adapter_auto_takes_the_cpu_and_gpu_says_why_not() {
    let run = |device: &str| {
        let mut command = partita(
            &fixture(),
            &format!("score --token-ids 1,2 --json --device {device}"),
        );
        command
            .env("VK_DRIVER_FILES", "/none")
            .env("VK_ICD_FILENAMES", "/none")
            .output()
            .unwrap()
    };
    assert!(stdout(run("auto")).contains("CPU"));
    assert!(String::from_utf8_lossy(&run("gpu").stderr).contains("adapter"));
}
