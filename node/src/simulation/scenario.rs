//! A simulated cluster before it runs.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use crate::{GroupedOperationRequirement, Split};

/// Some machines, the network between them, and the seed of all that is left to chance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scenario {
    /// Decides each packet's fate, and the faults and requests of [`Scenario::check`].
    pub seed: u64,
    /// One for each rank. A rank's name is its index.
    pub ranks: Vec<Machine>,
    /// Whether rank 0 lives inside the coordinator, as it does by default. No fault reaches it there.
    pub own_rank: bool,
    /// How each stage is divided, unless the builder is told. By default by experts.
    pub split: Split,
    /// The number of stages, unless the builder is told.
    pub stages: Option<usize>,
    /// What lies between the machines.
    pub network: Network,
    /// A run that takes longer on the simulated clock has hung. By default ten minutes.
    pub time_limit: Duration,
}

/// What a rank runs on. The arithmetic is real, but the time that it takes is made up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// Its share of the model, by default 1, or `None` to leave that to the planner.
    pub share: Option<f64>,
    /// Bytes for weights. By default 1 TiB.
    pub memory: u64,
    /// What a computation takes on one row. Each further row adds a fiftieth. By default 10 ms.
    pub compute_time: Duration,
    /// What it can compute. By default everything.
    pub operations: Vec<GroupedOperationRequirement>,
    /// The mixers and weight formats that it has no kernels for, such as `attention` or `Q4_K`.
    pub lacks: Vec<String>,
    /// The most rows that it takes in a step, if that is less than usual.
    pub max_rows: Option<usize>,
}

/// How packets travel. Unequal delays reorder them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Network {
    /// The least delay, one way. By default 1 ms.
    pub delay: Duration,
    /// The most that is added to it. By default none.
    pub jitter: Duration,
    /// The fraction of packets that are lost. By default none.
    pub loss: f64,
    /// What a socket can receive. By default 2 MB a second, which suits a tiny model.
    pub bytes_per_second: u32,
}

/// A run that went wrong.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("seed {seed}: {problem}")]
#[non_exhaustive]
pub struct Failure {
    /// The seed that replays it.
    pub seed: u64,
    /// What went wrong, followed by the faults and events that led there.
    pub problem: String,
}

/// So that `unwrap` prints the story line by line.
impl std::fmt::Debug for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// Each draws from a stream of its own, so that a change in one leaves the others as they were.
pub(super) enum Chance {
    Scenario,
    Packets,
    Faults,
    Requests,
    Storm,
}

impl Scenario {
    /// Equal machines on a perfect network.
    pub fn new(ranks: usize) -> Self {
        let machine = Machine {
            share: Some(1.0),
            memory: 1 << 40,
            compute_time: Duration::from_millis(10),
            operations: GroupedOperationRequirement::ALL.to_vec(),
            lacks: Vec::new(),
            max_rows: None,
        };
        let network = Network {
            delay: Duration::from_millis(1),
            jitter: Duration::ZERO,
            loss: 0.0,
            bytes_per_second: 2_000_000,
        };
        let time_limit = Duration::from_secs(600);
        Self {
            seed: 0,
            ranks: vec![machine; ranks],
            own_rank: true,
            split: Split::Experts,
            stages: None,
            network,
            time_limit,
        }
    }

    /// Two to five unequal machines under any split, on a network between perfect and poor.
    pub fn from_seed(seed: u64) -> Self {
        let mut scenario = Self {
            seed,
            ..Self::new(0)
        };
        let rng = &mut scenario.rng(Chance::Scenario);
        scenario.ranks = Self::new(rng.random_range(2..=5)).ranks;
        let measured = rng.random_bool(0.2);
        for machine in &mut scenario.ranks {
            machine.share = (!measured).then(|| rng.random_range(1.0..3.0));
            machine.compute_time = Duration::from_millis(rng.random_range(10..80));
        }
        scenario.own_rank = rng.random_bool(0.75);
        scenario.network.delay = Duration::from_millis(rng.random_range(0..10));
        scenario.network.jitter = Duration::from_millis(rng.random_range(0..40));
        scenario.network.loss = [0.0, 0.005, 0.02, 0.05][rng.random_range(0..4)];
        scenario.split =
            [Split::Auto, Split::Layers, Split::Experts, Split::Tensor][rng.random_range(0..4)];
        scenario.stages = rng.random_bool(0.3).then_some(2);
        scenario
    }

    pub(super) fn rng(&self, chance: Chance) -> ChaCha8Rng {
        let mut rng = ChaCha8Rng::seed_from_u64(self.seed);
        rng.set_stream(chance as u64);
        rng
    }

    pub(super) fn is_remote(&self, rank: usize) -> bool {
        rank < self.ranks.len() && (rank > 0 || !self.own_rank)
    }
}
