//! The coordinator's side: starts the command, relays its log, and watches for its end.

use std::{ffi::OsString, process::Stdio, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{Briefing, READY, Ready, START_TIMEOUT};
use crate::{
    Error, Result,
    cluster::network::{Address, Dialer},
    rank::{Admission, Connector, Joined, Loss},
};

/// A longer line is relayed in parts.
const MAX_LINE_BYTES: u64 = 4096;

/// Of what a rank says before it is ready, so much is kept to explain a failure.
const KEPT_LINES: usize = 8;

/// How long a command's last words may trail its end.
const LAST_WORDS: Duration = Duration::from_millis(100);

type Lines = BoxStream<'static, String>;

pub(in crate::cluster) struct Started {
    pub name: String,
    /// The program, then its arguments.
    pub command: Vec<OsString>,
    /// The name that ssh was given, which may lead to the rank where its own address does not.
    pub host: Option<String>,
    pub briefing: Briefing,
    pub dialer: Dialer,
}

impl Connector for Started {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        Box::pin(async move {
            let mut child = self.spawn()?;
            let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
            let (Some(mut input), Some(output), Some(log)) = pipes else {
                return Err(Error::Internal("a child has no pipes".into()));
            };
            let briefing = serde_json::to_string(&self.briefing);
            let briefing = briefing.map_err(|cause| Error::Settings(cause.to_string()))? + "\n";
            // If this fails the command has ended, and its own words say why.
            let _ = timeout(START_TIMEOUT, input.write_all(briefing.as_bytes())).await;

            let (mut output, mut log) = (lines(output), lines(log));
            let (Ready { host, port }, said) =
                self.ready(&mut child, &mut output, &mut log).await?;
            let name = self.name.clone();
            let log = stream::iter(said).chain(stream::select(log, output));
            tokio::spawn(log.for_each(move |line| {
                relay(&name, &line);
                std::future::ready(())
            }));

            let hosts = [host].into_iter().chain(self.host.clone());
            let places: Vec<_> = hosts
                .map(|host| Address {
                    host,
                    port: Some(port),
                })
                .collect();
            let advice = "it has started, so UDP is blocked; choose `ports` in the cluster file \
                          and open them in its firewall, or choose another `interface`";
            let link = self
                .dialer
                .dial_any(&places, admission.timeout, advice)
                .await?;
            let program = self.program();
            let ended = async move {
                let _lifeline = input;
                let cause = end_of(&program, &mut child).await;
                Loss {
                    cause,
                    clean: matches!(child.try_wait(), Ok(Some(status)) if status.success()),
                }
            };
            Ok(Joined {
                handle: admission
                    .greet(link, Some(self.dialer.keys.clone()))
                    .await?,
                ended: ended.boxed(),
            })
        })
    }
}

impl Started {
    fn program(&self) -> String {
        self.command[0].to_string_lossy().into_owned()
    }

    fn spawn(&self) -> Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).kill_on_drop(true);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // With this, srun would ask one node for all the job's GPUs. Without, it gets that node's.
        command.env_remove("SLURM_GPUS");
        // Ctrl-C is for the coordinator, which may have requests to finish.
        #[cfg(unix)]
        command.process_group(0);
        command
            .spawn()
            .map_err(|e| Error::Rank(format!("cannot run {}: {e}", self.program())))
    }

    /// Also gives what the command has said so far, which is logged only if the start succeeds:
    /// a host that is down would repeat itself with every try.
    async fn ready(
        &self,
        child: &mut Child,
        output: &mut Lines,
        log: &mut Lines,
    ) -> Result<(Ready, Vec<String>)> {
        let (program, mut said) = (self.program(), Vec::new());
        let mut deadline = std::pin::pin!(sleep(START_TIMEOUT));
        let failure = loop {
            tokio::select! {
                biased;
                () = &mut deadline => break format!("it is not ready after {START_TIMEOUT:?}"),
                Some(line) = log.next() => said.push(line),
                Some(line) = output.next() => {
                    let ready = line.split_once(READY).map(|(_, ready)| serde_json::from_str(ready));
                    if let Some(Ok(ready)) = ready {
                        return Ok((ready, said));
                    }
                }
                end = end_of(&program, child) => break end,
            }
            said.drain(..said.len().saturating_sub(KEPT_LINES));
        };
        said.extend(
            log.take(KEPT_LINES)
                .take_until(sleep(LAST_WORDS))
                .collect::<Vec<_>>()
                .await,
        );
        let advice = match child
            .try_wait()
            .ok()
            .flatten()
            .and_then(|status| status.code())
        {
            Some(255) if self.host.is_some() => "; ssh must log in there without any question",
            Some(126 | 127) => "; install partita there, or give its path as `binary`",
            _ => "",
        };
        let said = if said.is_empty() {
            String::new()
        } else {
            format!(": {}", said.join(" "))
        };
        Err(Error::Rank(format!("{failure}{said}{advice}")))
    }
}

async fn end_of(program: &str, child: &mut Child) -> String {
    let program = program.rsplit('/').next().unwrap_or(program);
    match child.wait().await {
        Ok(status) => format!("its {program} process has ended ({status})"),
        Err(cause) => format!("its {program} process cannot be watched: {cause}"),
    }
}

fn lines(pipe: impl AsyncRead + Send + Unpin + 'static) -> Lines {
    let next = |mut pipe: BufReader<_>| async move {
        let mut line = Vec::new();
        let read = (&mut pipe)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
            .await;
        let line = String::from_utf8_lossy(&line)
            .trim()
            .replace(char::is_control, " ");
        (read.ok()? > 0).then_some((line, pipe))
    };
    stream::unfold(BufReader::new(pipe), next).fuse().boxed()
}

/// A rank's lines begin with their level. Any other, such as ssh's or a panic's, is a warning.
fn relay(rank: &str, line: &str) {
    match line.split_once(' ') {
        Some(("TRACE" | "DEBUG", text)) => tracing::debug!("[{rank}] {text}"),
        Some(("INFO", text)) => tracing::info!("[{rank}] {text}"),
        Some(("WARN" | "ERROR", text)) => tracing::warn!("[{rank}] {text}"),
        _ if line.is_empty() => {}
        _ => tracing::warn!("[{rank}] {line}"),
    }
}
