//! The cluster file: which keys it has, and what they mean.

mod error;
mod flags;
mod table;
mod values;

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

pub use error::ClusterFileError;
use error::Mistake;
use table::Table;
use values::{
    Parsed, as_flag, count, duration, index_from_0, number, ports, rate, size, split, suggest,
    text, word,
};

use super::{Cluster, Description, Job, RankOptions, RankSpec, Slurm, folders, spec::Start};
use crate::{CheckpointChoice, Split};

const FORMAT: usize = 1;

/// A kilobyte for each rank that a cluster may have.
const MAX_BYTES: u64 = 1 << 20;

const TOP: &[&str] = &[
    "version",
    "model",
    "split",
    "stages",
    "keys",
    "interface",
    "ports",
    "cache",
    "cache_size",
    "timeout",
    "rank",
    "job",
];
const EVERY_RANK: &[&str] = &["name", "share", "memory"];
const HARDWARE: &[&str] = &["device", "threads", "gpu_memory", "numa"];
const STARTED: &[&str] = &[
    "start",
    "binary",
    "cache",
    "cache_size",
    "checkpoint",
    "ports",
];
const SSH: &[&str] = &["host", "ssh_config", "interface"];
const SLURM: &[&str] = &["per", "nodes", "interface"];
const DESCRIBED: &[&str] = &["start", "bandwidth", "gflops", "link", "round_trip"];
const ADDRESS: &[&str] = &["address"];

impl Cluster {
    /// Reads and checks a cluster file. The paths in it are relative to its folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ClusterFileError> {
        let path = path.as_ref();
        let error = |text, mistake| ClusterFileError {
            path: path.into(),
            text,
            mistake: Box::new(mistake),
        };
        let text = read(path).map_err(|mistake| error(String::new(), mistake))?;
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let reader = Reader {
            folder: absolute.parent().unwrap_or(&absolute),
        };
        reader
            .cluster(&text)
            .map_err(|mistake| error(text, mistake))
    }
}

fn read(path: &Path) -> Result<String, Mistake> {
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_BYTES + 1)));
    let text = text.map_err(|cause| {
        let mistake = Mistake::new(None, format!("cannot read this cluster file: {cause}"));
        match cause.kind() {
            io::ErrorKind::InvalidData => mistake.help("save it as UTF-8"),
            io::ErrorKind::NotFound => mistake.help("`partita init` writes one"),
            _ => mistake,
        }
    })?;
    if text.len() as u64 > MAX_BYTES {
        return Err(Mistake::new(None, "a cluster file has at most 1 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn syntax(source: &str, cause: &toml::de::Error) -> Mistake {
    let at = cause.span().map_or(0, |span| span.start);
    let line = source.lines().nth(
        source
            .bytes()
            .take(at)
            .filter(|&byte| byte == b'\n')
            .count(),
    );
    let unseen = |c: &char| (c.is_whitespace() || c.is_control()) && !matches!(c, ' ' | '\t');
    let help = match line.unwrap_or_default().chars().find(unseen) {
        Some('\r') => "save the file with LF or CRLF line endings".into(),
        Some(c) => format!(
            "the line has the invisible character U+{:04X}: retype it",
            c as u32
        ),
        None => "a line is a [table], a # comment or key = \"text\", with straight quotes \
                 ('single' ones around backslashes)"
            .to_owned(),
    };
    Mistake::new(
        cause.span(),
        format!("this is not TOML: {}", cause.message()),
    )
    .help(help)
}

struct Reader<'a> {
    folder: &'a Path,
}

impl Reader<'_> {
    fn cluster(&self, source: &str) -> Result<Cluster, Mistake> {
        let document = toml::de::DeTable::parse(source).map_err(|e| syntax(source, &e))?;
        let top = Table::top(document.get_ref());
        if let Some(version) = top
            .get("version", count)?
            .filter(|&version| version != FORMAT)
        {
            let problem =
                format!("this file has format {version}, and this Partita reads {FORMAT}");
            return Err(Mistake::new(top.span("version"), problem).help("upgrade Partita"));
        }
        refuse_unknown(&top, &[TOP, flags::KEYS].concat())?;
        let tables = top.tables("rank")?;
        let ranks = tables
            .iter()
            .enumerate()
            .map(|(index, table)| self.rank(index, table));
        let listed = ranks.collect::<Result<Vec<_>, _>>()?;
        let defaults = match flags::simulated_ranks(&top, !listed.is_empty())? {
            Some(ranks) => Cluster {
                split: Split::Experts,
                ..Cluster::new(ranks)
            },
            None => Cluster::new(listed),
        };
        let cluster = Cluster {
            model: top.get("model", |name| self.model(name))?,
            split: top.get("split", split)?.unwrap_or(defaults.split),
            stages: top.get("stages", count)?,
            keys: top.get("keys", |path| self.path(path))?,
            interface: top.get("interface", text)?,
            ports: top.get("ports", ports)?,
            cache: top.get("cache", |path| self.path(path))?,
            cache_size: top.get("cache_size", size)?,
            timeout: top.get("timeout", duration)?.unwrap_or(defaults.timeout),
            load: flags::load_settings(&top, self)?,
            job: top
                .table("job")?
                .map(|table| self.job(&table))
                .transpose()?,
            ..defaults
        };
        cluster.check().map_err(|flaw| {
            let span = match flaw.rank.map(|rank| tables.get(rank)) {
                Some(Some(table)) => table.span(flaw.key),
                Some(None) => top.span("shares"),
                None => top.span(flaw.key),
            };
            Mistake::new(span, flaw.problem)
        })?;
        Ok(cluster)
    }

    fn rank(&self, index: usize, table: &Table) -> Result<RankSpec, Mistake> {
        refuse_unknown(
            table,
            &[
                EVERY_RANK,
                HARDWARE,
                STARTED,
                SSH,
                &SLURM[..2],
                ADDRESS,
                &DESCRIBED[1..],
            ]
            .concat(),
        )?;
        let start = start(table)?;
        // Another machine's paths are not relative to this file.
        let remote = matches!(start, Start::Ssh(_));
        let path = |path: &str| {
            if remote {
                text(path).map(PathBuf::from)
            } else {
                self.path(path)
            }
        };
        let program = |name: &str| {
            if name.contains('/') {
                path(name)
            } else {
                text(name).map(Into::into)
            }
        };
        let checkpoint = |text: &str| match text.into() {
            CheckpointChoice::At(_) => path(text).map(CheckpointChoice::At),
            choice => Ok(choice),
        };
        Ok(RankSpec {
            name: table
                .get("name", text)?
                .unwrap_or_else(|| index.to_string()),
            share: table.get("share", number)?,
            options: RankOptions {
                device: table.get("device", as_flag)?,
                threads: table.get("threads", count)?,
                memory: table.get("memory", size)?,
                gpu_memory: table.get("gpu_memory", size)?,
                numa: table.get("numa", index_from_0)?,
                cache: table.get("cache", path)?,
                cache_size: table.get("cache_size", size)?,
                checkpoint: table.get("checkpoint", checkpoint)?,
            },
            binary: table.get("binary", program)?,
            interface: table.get("interface", text)?,
            ports: table.get("ports", ports)?,
            ssh_config: table.get("ssh_config", |path| self.path(path))?,
            start,
        })
    }

    fn job(&self, table: &Table) -> Result<Job, Mistake> {
        const SERVE: &[&str] = &["kind", "listen", "api_key"];
        const BATCH: &[&str] = &["kind", "input", "output", "concurrency", "shard"];
        refuse_unknown(table, &[SERVE, &BATCH[1..]].concat())?;
        if table.require("kind", "serve", word(&["serve", "batch"]))? == "serve" {
            refuse_misplaced(
                table,
                SERVE,
                "a server",
                "remove it, or make the kind \"batch\"",
            )?;
            let (listen, api_key) = (table.get("listen", text)?, table.get("api_key", text)?);
            return Ok(Job::Serve { listen, api_key });
        }
        refuse_misplaced(
            table,
            BATCH,
            "a batch",
            "remove it, or make the kind \"serve\"",
        )?;
        let path = |path: &str| self.path(path).map(|path| folders::expand(&path));
        Ok(Job::Batch {
            input: table.require("input", "requests.jsonl", path)?,
            output: table.require("output", "answers.jsonl", path)?,
            concurrency: table.get("concurrency", count)?,
            shard: table.get("shard", text)?,
        })
    }

    /// A leading `~` is left for the machine that uses the path.
    fn path(&self, path: &str) -> Parsed<PathBuf> {
        let path = PathBuf::from(text(path)?);
        Ok(if path.starts_with("~") {
            path
        } else {
            self.folder.join(path)
        })
    }

    /// A path if it looks like one or something is there, and otherwise a name on the hub.
    fn model(&self, name: &str) -> Parsed<String> {
        let path = folders::expand(&self.path(name)?);
        let is_path = name.starts_with(['.', '~']) || name.ends_with(".gguf") || path.exists();
        Ok(if is_path {
            path.to_string_lossy().into()
        } else {
            name.into()
        })
    }
}

fn start(table: &Table) -> Result<Start, Mistake> {
    let only = |own: &[&[&str]], kind: &str, help: &str| {
        refuse_misplaced(table, &[EVERY_RANK, &own.concat()].concat(), kind, help)
    };
    let other_start = "remove it, or change `start`";
    if let Some(address) = table.get("address", text)? {
        let help = "remove it: that rank's settings are the flags of its `partita rank`";
        only(&[ADDRESS], "a rank that is running already", help)?;
        return Ok(Start::Address(address));
    }
    match table.get("start", word(&["process", "ssh", "slurm", "described"]))? {
        None => {
            let help = "remove it, or add start = \"process\", \"ssh\" or \"slurm\"";
            only(&[HARDWARE], "a rank inside the coordinator", help).map(|()| Start::Inside)
        }
        Some("process") => {
            only(&[HARDWARE, STARTED], "a child process", other_start).map(|()| Start::Process)
        }
        Some("described") => {
            only(
                &[DESCRIBED],
                "a machine that is only described",
                other_start,
            )?;
            table.require("memory", "64 GiB", size)?;
            let mut description = Description::new(
                table.require("bandwidth", "60 GB/s", rate)?,
                table.require("gflops", "1000", number)? * 1e9,
                table.require("link", "10 Gbit/s", rate)?,
            );
            description.round_trip = table
                .get("round_trip", duration)?
                .unwrap_or(description.round_trip);
            Ok(Start::Described(description))
        }
        Some("ssh") => {
            only(
                &[HARDWARE, STARTED, SSH],
                "a rank that ssh starts",
                other_start,
            )?;
            table
                .require("host", "me@tower.local", text)
                .map(Start::Ssh)
        }
        Some(_) => {
            only(
                &[HARDWARE, STARTED, SLURM],
                "a rank that Slurm starts",
                other_start,
            )?;
            Ok(Start::Slurm(Slurm {
                per_socket: table.get("per", word(&["node", "socket"]))? == Some("socket"),
                other_nodes_only: table.get("nodes", word(&["all", "others"]))? == Some("others"),
            }))
        }
    }
}

fn refuse_unknown(table: &Table, known: &[&str]) -> Result<(), Mistake> {
    let Some((key, span)) = table.stranger(known) else {
        return Ok(());
    };
    let help = match TOP.contains(&key) || flags::KEYS.contains(&key) {
        true => "it is a setting of the whole cluster: move it above the first table".into(),
        false => suggest(key, known),
    };
    Err(Mistake::new(span, format!("unknown key `{key}`")).help(help))
}

fn refuse_misplaced(
    table: &Table,
    fitting: &[&str],
    kind: &str,
    help: &str,
) -> Result<(), Mistake> {
    let Some((key, span)) = table.stranger(fitting) else {
        return Ok(());
    };
    Err(Mistake::new(span, format!("`{key}` does not apply to {kind}")).help(help))
}
