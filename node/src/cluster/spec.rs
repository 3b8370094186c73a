//! A cluster as its user describes it, in a file or in code.

use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

use super::{Description, LoadSettings, RankOptions, Slurm, network::Address, ssh::Destination};
use crate::{
    Split,
    limits::{DEFAULT_TIMEOUT, MAX_RANKS, MAX_THREADS, MAX_TIMEOUT, MIN_TIMEOUT},
};

/// Some ranks, and how each is started and reached.
///
/// ```
/// use partita::{Cluster, Coordinator, RankSpec};
///
/// let mut tower = RankSpec::ssh("tower", "me@tower.local");
/// tower.options.memory = Some(20 << 30);
/// let cluster = Cluster::new([RankSpec::inside("here"), tower]);
/// let builder = Coordinator::builder().cluster(cluster);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cluster {
    /// The model, unless the builder is given one.
    pub model: Option<String>,
    /// In the order of the reduce.
    pub ranks: Vec<RankSpec>,
    /// How each stage is divided, unless the builder is told.
    pub split: Split,
    /// The number of stages, unless the builder is told. By default the planner chooses.
    pub stages: Option<usize>,
    /// The keys of ranks that are running already. By default [`default_keys`](crate::default_keys).
    pub keys: Option<PathBuf>,
    /// The network interface of every machine, such as `ib0`, or an address of the coordinator's.
    pub interface: Option<String>,
    /// The UDP ports from which each started rank takes one, by default any; and from which the
    /// coordinator takes one for joined machines, by default 7401 and up.
    pub ports: Option<RangeInclusive<u16>>,
    /// The coordinator's folder for plans, and the default of [`RankOptions::cache`].
    pub cache: Option<PathBuf>,
    /// The default of [`RankOptions::cache_size`].
    pub cache_size: Option<u64>,
    /// How long a rank may be silent before it counts as lost. By default 1.5 s.
    pub timeout: Duration,
    /// What child processes and Slurm's ranks run, unless they name their own binary. By default
    /// `partita` from the `PATH`.
    pub program: PathBuf,
    /// How the model is loaded, unless the builder is told.
    pub load: LoadSettings,
    pub(super) job: Option<Job>,
}

/// One rank of a [`Cluster`], or with [`RankSpec::slurm`] a group of them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RankSpec {
    /// Its name in logs and reports.
    pub name: String,
    /// Its part of the weights, where 1 is an average rank's. By default it follows measured speed.
    pub share: Option<f64>,
    /// What it may use. Of a rank that is running already, only the memory can be bounded.
    pub options: RankOptions,
    /// The `partita` program on its machine.
    pub binary: Option<PathBuf>,
    /// Overrides [`Cluster::interface`], with a name or an address of the rank's machine.
    pub interface: Option<String>,
    /// Overrides [`Cluster::ports`].
    pub ports: Option<RangeInclusive<u16>>,
    /// A file that ssh reads instead of `~/.ssh/config`.
    pub ssh_config: Option<PathBuf>,
    pub(super) start: Start,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Start {
    Inside,
    /// On a thread of the coordinator, behind QUIC on loopback.
    Loopback,
    Process,
    Ssh(String),
    Slurm(Slurm),
    Address(String),
    Described(Description),
}

/// What `partita launch` does with a cluster: the `[job]` of its file.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Job {
    /// Serves the OpenAI API.
    #[non_exhaustive]
    Serve {
        /// The address for HTTP.
        listen: Option<String>,
        /// What clients must present.
        api_key: Option<String>,
    },
    /// Works through a file of requests.
    #[non_exhaustive]
    Batch {
        /// The requests.
        input: PathBuf,
        /// Where the answers go.
        output: PathBuf,
        /// Requests in progress at once.
        concurrency: Option<usize>,
        /// The part of the input to take.
        shard: Option<String>,
    },
}

/// A setting that cannot stand.
pub(super) struct Flaw {
    pub rank: Option<usize>,
    /// As the file spells it.
    pub key: &'static str,
    pub problem: String,
}

impl Cluster {
    /// These ranks, with every setting at its default. It is checked when it starts.
    pub fn new(ranks: impl IntoIterator<Item = RankSpec>) -> Self {
        Self {
            model: None,
            ranks: ranks.into_iter().collect(),
            split: Split::Auto,
            stages: None,
            keys: None,
            interface: None,
            ports: None,
            cache: None,
            cache_size: None,
            timeout: DEFAULT_TIMEOUT,
            program: "partita".into(),
            load: LoadSettings::default(),
            job: None,
        }
    }

    /// The file's `[job]`, if it has one.
    pub fn job(&self) -> Option<&Job> {
        self.job.as_ref()
    }

    pub(super) fn check(&self) -> Result<(), Flaw> {
        let flaw = |rank, (key, problem)| Flaw { rank, key, problem };
        let count = self.ranks.len();
        if !(1..=MAX_RANKS).contains(&count) {
            let problem = format!(
                "a cluster has 1 to {MAX_RANKS} ranks, each a [[rank]], not {count}; \
                 for this machine alone, write `ranks = 1`"
            );
            return Err(flaw(None, ("rank", problem)));
        }
        if !(MIN_TIMEOUT..=MAX_TIMEOUT).contains(&self.timeout) {
            let problem = format!(
                "the timeout is {MIN_TIMEOUT:?} to {MAX_TIMEOUT:?}, not {:?}",
                self.timeout
            );
            return Err(flaw(None, ("timeout", problem)));
        }
        if self
            .ranks
            .iter()
            .all(|rank| matches!(rank.start, Start::Described(_)))
        {
            let problem = "every rank is only described: add a [[rank]] for this machine, with share = 0 if it is to hold nothing";
            return Err(flaw(None, ("rank", problem.into())));
        }
        for (index, rank) in self.ranks.iter().enumerate() {
            rank.check(&self.ranks[..index])
                .map_err(|found| flaw(Some(index), found))?;
        }
        Ok(())
    }
}

impl RankSpec {
    /// A rank inside the coordinator. Such ranks need no network.
    pub fn inside(name: impl Into<String>) -> Self {
        Self::new(name, Start::Inside)
    }

    /// A child process on this machine.
    pub fn process(name: impl Into<String>) -> Self {
        Self::new(name, Start::Process)
    }

    /// A rank that the system's ssh starts on `host`, which is `[user@]name[:port]`.
    pub fn ssh(name: impl Into<String>, host: impl Into<String>) -> Self {
        Self::new(name, Start::Ssh(host.into()))
    }

    /// Ranks that srun starts in the Slurm allocation that the coordinator runs in.
    pub fn slurm(name: impl Into<String>, layout: Slurm) -> Self {
        Self::new(name, Start::Slurm(layout))
    }

    /// A rank that is listening at `address` already.
    pub fn at(name: impl Into<String>, address: impl Into<String>) -> Self {
        Self::new(name, Start::Address(address.into()))
    }

    /// A machine with so many bytes of `memory` that only [`Builder::plan`](crate::Builder::plan) counts on.
    pub fn described(name: impl Into<String>, memory: u64, description: Description) -> Self {
        let mut rank = Self::new(name, Start::Described(description));
        rank.options.memory = Some(memory);
        rank
    }

    pub(super) fn new(name: impl Into<String>, start: Start) -> Self {
        Self {
            name: name.into(),
            share: None,
            options: RankOptions::default(),
            binary: None,
            interface: None,
            ports: None,
            ssh_config: None,
            start,
        }
    }

    fn check(&self, earlier: &[Self]) -> Result<(), (&'static str, String)> {
        let Self {
            name,
            share,
            options,
            binary,
            start,
            ..
        } = self;
        if name.is_empty() || name.contains(char::is_control) {
            return Err((
                "name",
                format!("{name:?} is not a name: use one line of text"),
            ));
        }
        if earlier.iter().any(|other| other.name == *name) {
            return Err(("name", format!("two ranks are named `{name}`: rename one")));
        }
        if let Some(share) = share.filter(|share| !(0.0..=1e12).contains(share)) {
            return Err((
                "share",
                format!("a share is a number from 0 to 1e12, not {share}"),
            ));
        }
        if let Some(threads) = options
            .threads
            .filter(|count| !(1..=MAX_THREADS).contains(count))
        {
            return Err((
                "threads",
                format!("a rank has 1 to {MAX_THREADS} threads, not {threads}"),
            ));
        }
        if binary
            .as_ref()
            .is_some_and(|binary| binary.to_string_lossy().starts_with('-'))
        {
            return Err((
                "binary",
                "this looks like an option: give the program's path".into(),
            ));
        }
        match start {
            Start::Ssh(host) => host
                .parse::<Destination>()
                .map(drop)
                .map_err(|e| ("host", e)),
            Start::Address(text) => text
                .parse::<Address>()
                .map(drop)
                .map_err(|e| ("address", e)),
            Start::Described(description) if !description.is_sound() => {
                Err(("start", format!("no machine has {description:?}")))
            }
            _ => Ok(()),
        }
    }
}
