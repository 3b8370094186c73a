//! The faults that a seed stands for.

use std::time::Duration;

use rand::{RngExt, rngs::ChaCha8Rng, seq::IndexedRandom};
use tokio::time::sleep;

use super::{Cluster, Fault, Scenario, scenario::Chance};
use crate::{Coordinator, Status};

/// The faults that silence a rank outright.
const SILENCING: [Fault; 4] = [Fault::Crash, Fault::Freeze, Fault::Partition, Fault::Mute];

/// Out of step with everything else, so that faults come at any point of a token.
const LOOK: Duration = Duration::from_millis(13);

/// Rank 0 is spared, so that somebody is always left to carry the model.
pub(super) struct FaultSchedule {
    /// Whether a long prompt is read first, so that the answers begin with a prefix hit.
    pub warms_up: bool,
    /// Silences a rank in the middle of an answer. No other incident touches that rank.
    pub blow: Incident,
    /// They begin with the run, and so before or during the first load.
    pub early: Vec<Incident>,
    /// They may overlap, and be too short to notice.
    pub late: Vec<Incident>,
}

#[derive(Clone, Copy)]
pub(super) struct Incident {
    pub rank: usize,
    pub fault: Fault,
    after_tokens: u64,
    delay: Duration,
    pub duration: Duration,
}

impl FaultSchedule {
    /// For answers of `tokens` tokens in all. There are at least two ranks.
    pub(super) fn draw(scenario: &Scenario, tokens: u64) -> Self {
        let rng = &mut scenario.rng(Chance::Faults);
        let mut ranks: Vec<_> = (1..scenario.ranks.len()).collect();
        let victim = ranks.swap_remove(rng.random_range(0..ranks.len()));
        let fault = SILENCING[rng.random_range(0..SILENCING.len())];
        let mut blow = Incident {
            fault,
            delay: Duration::ZERO,
            ..Incident::draw(rng, victim, tokens / 2)
        };
        let warms_up = rng.random_bool(0.5);
        // Its victim must have worked before, so only then can the blow come in the first prefill.
        if warms_up && rng.random_bool(0.5) {
            blow.after_tokens = 0;
        }
        let mut some = |most: usize| -> Vec<_> {
            let incident = |rng: &mut ChaCha8Rng| {
                let rank = *ranks.choose(rng)?;
                Some(Incident::draw(rng, rank, tokens))
            };
            (0..rng.random_range(0..=most))
                .filter_map(|_| incident(rng))
                .collect()
        };
        Self {
            warms_up,
            blow,
            early: some(1),
            late: some(4 + scenario.ranks.len() / 4),
        }
    }

    /// Whether anything happens to `rank` that is a reason to give it up.
    pub(super) fn harms(&self, rank: usize) -> bool {
        let mut all = self.early.iter().chain(&self.late).chain([&self.blow]);
        all.any(|one| {
            one.rank == rank
                && !matches!(
                    one.fault,
                    Fault::Busy(_) | Fault::DamagedDisk | Fault::NoPeers
                )
        })
    }
}

impl Incident {
    fn draw(rng: &mut ChaCha8Rng, rank: usize, tokens: u64) -> Self {
        let busy = Fault::Busy(Duration::from_millis(rng.random_range(2_000..8_000)));
        let others = [
            Fault::Deaf,
            Fault::Hang,
            Fault::BrokenDevice,
            busy,
            Fault::DamagedDisk,
            Fault::NoPeers,
        ];
        let faults = [&SILENCING[..], &others].concat();
        Self {
            rank,
            fault: faults[rng.random_range(0..faults.len())],
            after_tokens: rng.random_range(1..tokens),
            delay: Duration::from_millis(rng.random_range(0..300)),
            duration: Duration::from_secs_f64(0.05 * 160_f64.powf(rng.random())),
        }
    }

    pub(super) async fn wait_for_tokens(&self, coordinator: &Coordinator) {
        let is_time =
            |status: Status| status.generated_tokens >= self.after_tokens && status.running > 0;
        while !is_time(coordinator.status()) {
            sleep(LOOK).await;
        }
    }

    pub(super) async fn happen(self, cluster: Cluster) {
        sleep(self.delay).await;
        cluster.inject(self.rank, self.fault);
        sleep(self.duration).await;
        cluster.heal(self.rank);
    }
}
