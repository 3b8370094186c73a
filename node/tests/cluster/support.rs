//! Folders, processes and answers that the tests share.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use partita::{
    Answer, Builder, Cluster, Constraint, Coordinator, RankState, RankStatus, Request, Sampling,
};
use serde_json::Value;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_partita");
pub(crate) const MODEL: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/fixtures/tiny/granitemoe"
);
pub(crate) const SCORE: [&str; 4] = ["score", "--token-ids", "5,9,2,40,17,63", "--json"];
pub(crate) const HERE: &str = "[[rank]]\nname = 'here'\nshare = 1\n";

/// A test's own folder, which is also the home of the commands that it runs.
pub(crate) struct Site(tempfile::TempDir);

impl Site {
    pub(crate) fn new() -> Self {
        Self(tempfile::Builder::new().prefix("site").tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A rank's name that no other test's process has.
    pub(crate) fn name(&self, name: &str) -> String {
        format!("{name}-{}", self.0.path().file_name().unwrap().display())
    }

    /// A child process that is sent its weights, as if it were on another machine.
    pub(crate) fn process(&self, name: &str) -> String {
        self.process_beside_checkpoint(name) + "checkpoint = 'off'\n"
    }

    pub(crate) fn process_beside_checkpoint(&self, name: &str) -> String {
        format!(
            "[[rank]]\nname = '{}'\nstart = 'process'\nshare = 1\n",
            self.name(name)
        )
    }

    /// Writes `cluster.toml`, with the tiny model and a cache of its own. The split is fixed, since
    /// on a busy machine loopback can measure as a slow link.
    pub(crate) fn write(&self, tables: &[&str]) {
        let split = if tables[0].starts_with("split") {
            ""
        } else {
            "split = 'experts'\n"
        };
        let text = format!(
            "model = '{MODEL}'\ncache = 'cache'\n{split}{}",
            tables.join("\n")
        );
        fs::write(self.path("cluster.toml"), text).unwrap();
    }

    pub(crate) fn cluster(&self) -> Cluster {
        let mut cluster = Cluster::from_file(self.path("cluster.toml")).unwrap();
        cluster.program = BINARY.into();
        cluster
    }

    pub(crate) fn builder(&self) -> Builder {
        Coordinator::builder().cluster(self.cluster()).threads(1)
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.0.path())
            .env("HOME", self.0.path());
        command
            .env_remove("XDG_CONFIG_HOME")
            .env_remove("XDG_CACHE_HOME")
            .env_remove("RUST_LOG");
        command
    }

    /// A command on `cluster.toml`.
    pub(crate) fn partita(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(BINARY);
        command
            .args(arguments)
            .args(["--cluster", "cluster.toml", "--threads", "1"]);
        command
    }

    pub(crate) fn run(&self, arguments: &[&str]) -> Output {
        self.partita(arguments).output().unwrap()
    }

    /// `partita serve` on `cluster.toml`, with a copy of the tiny model that has a tokenizer.
    pub(crate) fn serve(&self) -> Command {
        let mut arguments = self.served_model();
        arguments.extend(["--listen", "127.0.0.1:0"]);
        self.partita(&arguments)
    }

    /// Makes that copy, and gives the arguments that serve it.
    pub(crate) fn served_model(&self) -> Vec<&str> {
        fs::create_dir(self.path("served")).unwrap();
        for file in [
            "config.json",
            "model.safetensors",
            "../../../openai/checkpoint/tokenizer.json",
        ] {
            let from = PathBuf::from(MODEL).join(file);
            fs::copy(&from, self.path("served").join(from.file_name().unwrap())).unwrap();
        }
        vec!["serve", "--model", "served", "--device", "cpu"]
    }

    /// Starts `command`, with all that it prints going to the file `log`.
    pub(crate) fn spawn(&self, command: &mut Command, log: &str) -> Process {
        let log = fs::File::create(self.path(log)).unwrap();
        Process(
            command
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        )
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Waits until the file `log` has `phrase`, and gives the word after it.
    pub(crate) async fn word_after(&self, log: &str, phrase: &str) -> String {
        let rest = || {
            Some(
                self.read(log)
                    .split_once(phrase)?
                    .1
                    .split_once('\n')?
                    .0
                    .to_owned(),
            )
        };
        eventually(&format!("{log} says `{phrase}`"), || rest().is_some()).await;
        rest().unwrap().split(' ').next().unwrap().into()
    }

    /// Starts `partita rank` with the keys in the file `keys`, which is made if need be.
    pub(crate) fn listen(&self, address: &str, keys: &str) -> (Process, SocketAddr) {
        partita::create_keys(self.path(keys)).unwrap();
        let mut command = self.command(BINARY);
        command.args([
            "rank",
            "--json",
            "--threads",
            "1",
            "--listen",
            address,
            "--keys",
            keys,
        ]);
        let mut rank = Process(
            command
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        let line = BufReader::new(rank.0.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let said: Value = serde_json::from_str(&line).unwrap();
        (rank, said["address"].as_str().unwrap().parse().unwrap())
    }

    /// A cluster of the coordinator's own rank and one at `address`, with the keys in `keys.pem`.
    pub(crate) fn write_with(&self, address: impl std::fmt::Display) {
        let far = format!("[[rank]]\nname = 'far'\naddress = '{address}'\nshare = 1\n");
        self.write(&["keys = 'keys.pem'", HERE, &far]);
    }
}

/// Is killed when dropped.
pub(crate) struct Process(pub Child);

impl Process {
    /// Waits for its end, and says whether that was a success.
    pub(crate) async fn ended(&mut self) -> bool {
        eventually("it ends", || self.0.try_wait().unwrap().is_some()).await;
        self.0.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub(crate) fn log(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

pub(crate) fn json(output: &Output) -> Value {
    assert!(output.status.success(), "{}", log(output));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
pub(crate) fn assert_says(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "`{phrase}` is not in: {text}");
}

/// Checks the result of [`SCORE`] against one rank's, and that `ranks` ranks answered exchanges.
#[track_caller]
pub(crate) fn assert_scored_together(output: &Output, ranks: usize) -> Value {
    let alone = json(
        &Command::new(BINARY)
            .args(SCORE)
            .args(["--model", MODEL])
            .output()
            .unwrap(),
    );
    let together = json(output);
    let logprobs = |score: &Value| serde_json::from_value::<Vec<f32>>(score["logprobs"].clone());
    assert_close(&logprobs(&together).unwrap(), &logprobs(&alone).unwrap());
    let computed = |rank: &&Value| rank["exchanges"].as_u64() > Some(0);
    let busy = together["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(computed)
        .count();
    assert_eq!(busy, ranks, "{together}\n{}", log(output));
    together
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() < 1e-3),
        "{found:?} {expected:?}"
    );
}

/// The process of the started rank `name`.
pub(crate) fn pid(name: &str) -> Option<u32> {
    let pattern = format!("^[^ ]*partita rank --started-as {name}$");
    let found = Command::new("pgrep")
        .args(["-f", &pattern])
        .output()
        .unwrap();
    String::from_utf8_lossy(&found.stdout)
        .lines()
        .next()?
        .parse()
        .ok()
}

pub(crate) fn signal(pid: u32, signal: &str) {
    assert!(
        Command::new("kill")
            .args(["-s", signal, &pid.to_string()])
            .status()
            .unwrap()
            .success()
    );
}

pub(crate) async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "still waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Acts between the fifth token and the sixth.
struct Midway<F>(usize, Option<F>);

impl<F: FnOnce() + Send> Constraint for Midway<F> {
    fn mask(&mut self, _: &mut [f32]) -> Result<(), String> {
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.0 += 1;
        self.1
            .take_if(|_| self.0 == 5)
            .into_iter()
            .for_each(|act| act());
        Ok(())
    }
}

pub(crate) async fn answer(
    coordinator: &Coordinator,
    midway: impl FnOnce() + Send + 'static,
) -> partita::Result<(Vec<u32>, Vec<f32>)> {
    let mut request = Request::new(vec![5, 9, 40])
        .max_tokens(24)
        .sampling(Sampling::greedy());
    (
        request.ignore_stop_tokens,
        request.share_prefix,
        request.logprobs,
    ) = (true, false, Some(0));
    request.constraint = Some(Box::new(Midway(0, Some(midway))));
    let tokens = coordinator
        .generate(request)
        .await?
        .complete()
        .await?
        .tokens;
    Ok(tokens
        .iter()
        .map(|token| (token.id, token.logprob.unwrap()))
        .unzip())
}

/// Checks that `coordinator` answers as one rank does, whatever happens `midway`.
pub(crate) async fn assert_answers(
    coordinator: &Coordinator,
    midway: impl FnOnce() + Send + 'static,
) {
    let alone = Coordinator::builder()
        .model(MODEL)
        .threads(1)
        .start()
        .await
        .unwrap();
    let expected = answer(&alone, || ()).await.unwrap();
    let found = answer(coordinator, midway).await.unwrap();
    assert_eq!(found.0, expected.0);
    assert_close(&found.1, &expected.1);
}

/// An answer that goes on slowly for as long as a test needs.
pub(crate) struct LongAnswer {
    coordinator: Coordinator,
    answer: Answer,
    hurry: Arc<AtomicBool>,
}

struct Dawdle(Arc<AtomicBool>);

impl Constraint for Dawdle {
    fn mask(&mut self, _: &mut [f32]) -> Result<(), String> {
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        if !self.0.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(150));
        }
        Ok(())
    }
}

impl LongAnswer {
    const PROMPT: u32 = 130;
    const TOKENS: usize = 380;

    fn prompt() -> Vec<u32> {
        (0..Self::PROMPT).map(|index| index * 7 % 61).collect()
    }

    pub(crate) async fn begin(coordinator: &Coordinator) -> Self {
        let mut request = Request::new(Self::prompt()).max_tokens(Self::TOKENS);
        let hurry = Arc::<AtomicBool>::default();
        (request.ignore_stop_tokens, request.logprobs) = (true, Some(0));
        request.constraint = Some(Box::new(Dawdle(hurry.clone())));
        let answer = coordinator.generate(request).await.unwrap();
        eventually("it answers", || coordinator.status().generated_tokens > 0).await;
        Self {
            coordinator: coordinator.clone(),
            answer,
            hurry,
        }
    }

    /// Checks that it has run until now, that it is what one rank would give, and that nothing was
    /// lost on the way: no rank, and no more of the KV cache than a page for each of `moves`.
    pub(crate) async fn assert_undisturbed(self, moves: u64) {
        assert_eq!(self.coordinator.status().running, 1);
        self.hurry.store(true, Relaxed);
        let tokens = self.answer.complete().await.unwrap().tokens;
        let status = self.coordinator.status();
        assert_eq!((status.failovers, status.covered_exchanges), (0, 0));
        let needed = u64::from(Self::PROMPT) + Self::TOKENS as u64 + status.drafted_tokens;
        assert!(status.computed_tokens <= needed + 32 * moves, "{status:?}");

        let alone = Coordinator::builder()
            .model(MODEL)
            .threads(1)
            .chunk(1)
            .start()
            .await;
        let ids = [
            Self::prompt(),
            tokens.iter().map(|token| token.id).collect(),
        ]
        .concat();
        let expected = alone.unwrap().score(ids).await.unwrap().logprobs;
        let pairs = tokens.iter().zip(&expected[Self::PROMPT as usize - 1..]);
        let mut errors =
            Vec::from_iter(pairs.map(|(token, it)| (token.logprob.unwrap() - it).abs()));
        errors.sort_by(f32::total_cmp);
        // Rounding may break a router's near tie the other way, which later tokens then attend to.
        assert!(errors[Self::TOKENS * 9 / 10] <= 0.03, "{errors:?}");
    }
}

/// Waits until the rank of this name holds weights and has computed with them.
pub(crate) async fn until_it_computes(coordinator: &Coordinator, name: &str) {
    let before = named(coordinator, name).map_or(0, |rank| rank.exchanges);
    let works = |rank: RankStatus| rank.shard_bytes > 0 && rank.exchanges > before;
    eventually(&format!("{name} computes"), || {
        named(coordinator, name).is_some_and(works)
    })
    .await;
}

pub(crate) fn named(coordinator: &Coordinator, name: &str) -> Option<RankStatus> {
    let mut ranks = coordinator.status().ranks.into_iter();
    ranks.find(|rank| rank.name == name)
}

/// Checks that every rank is present and has a part in a right answer.
pub(crate) async fn assert_all_work(coordinator: &Coordinator) {
    let before = coordinator.status().ranks;
    assert_answers(coordinator, || ()).await;
    for (before, now) in before.iter().zip(coordinator.status().ranks) {
        let works = now.state == RankState::Present && now.exchanges > before.exchanges;
        assert!(works && now.shard_bytes > 0, "{now:?}");
    }
}

pub(crate) fn rank(coordinator: &Coordinator, seat: usize) -> RankStatus {
    coordinator.status().ranks.swap_remove(seat)
}
