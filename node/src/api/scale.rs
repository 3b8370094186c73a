//! What more machines like this one would do for a model, predicted without having them.

use std::time::Duration;

use partita_engine::{Cost, ExpertCut, Speeds};
use serde::Serialize;

use super::{
    launch::{Aim, Prepared},
    preview::briefly,
};
use crate::{
    Builder, DeviceChoice, Error, Result, Split,
    group::Planning,
    planner::{Candidate, HomeDevices, Preferences, Problem, QUOTED_PROMPT, Speed},
    protocol::{LinkSpeed, RankInfo},
    rank::cores,
};

/// Each network's name, round trip in microseconds, and bits a second.
const NETWORKS: [(&str, u64, f64); 4] = [
    ("Wi-Fi", 4000, 300e6),
    ("1 Gbit/s", 200, 1e9),
    ("10 Gbit/s", 50, 10e9),
    ("100 Gbit/s", 10, 100e9),
];

const RANKS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

/// The predicted speed of some equal machines on one kind of network.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScalePreview {
    /// Such as `Wi-Fi` or `10 Gbit/s`.
    pub network: String,
    /// The number of machines, the coordinator's included.
    pub ranks: usize,
    /// Whether the model fits on them. If not, the speeds are 0.
    pub fits: bool,
    /// The number of stages in the fastest plan.
    pub stages: usize,
    /// How its first stage is divided.
    pub split: Option<Split>,
    /// How many of the machines it uses.
    pub used_ranks: usize,
    /// Whether they would hold whole experts, rather than a slice of each.
    pub whole_experts: bool,
    /// For a prompt of 512 tokens.
    pub prefill_tokens_per_second: f64,
    /// For one sequence with a short context.
    pub decode_tokens_per_second: f64,
}

impl Builder {
    /// Predicts 1 to 64 equal machines on Wi-Fi and on three wired networks, each under its best
    /// plan. A machine has this one's free memory, and this `cost` or else what this machine's
    /// processor is measured to have. It reads no weights.
    pub async fn predict_scale(self, cost: Option<Cost>) -> Result<Vec<ScalePreview>> {
        self.predict_scale_with(cost, None).await
    }

    /// As [`Builder::predict_scale`], for machines with so many bytes of `memory`, if that is given.
    pub async fn predict_scale_with(
        self,
        cost: Option<Cost>,
        memory: Option<u64>,
    ) -> Result<Vec<ScalePreview>> {
        if let Some(cost) = cost.filter(|cost| !cost.is_sound()) {
            return Err(Error::Settings(format!("no machine has {cost:?}")));
        }
        briefly(async move {
            let preferences = Preferences {
                split: self.split.unwrap_or_default(),
                stages: self.stages,
                limits: self.limits,
            };
            // Each of the two ranks has all the threads, as each machine would.
            let threads = 2 * self.machine.threads.unwrap_or_else(cores);
            let alone = Builder {
                joined: None,
                on_invitation: None,
                ..self
            };
            let Prepared { launch, .. } = alone
                .ranks(2)
                .threads(threads)
                .device(DeviceChoice::Cpu)
                .prepare(Aim::Measure)
                .await?;
            // The second rank tells what QUIC itself costs here, which no network takes away.
            let mut measured = launch
                .gather(Planning {
                    always_measures: true,
                    ..Planning::default()
                })
                .await?
                .problem()?;
            let loopback = measured.ranks.swap_remove(1);
            let quic = loopback
                .speed
                .and_then(|speed| speed.link)
                .ok_or_else(|| Error::Rank(loopback.absence.unwrap_or_default()))?;
            let own = measured.ranks.swap_remove(0);
            let devices = cost
                .map(|in_ram| Speeds {
                    in_ram,
                    on_gpu: None,
                })
                .or(own.speed.map(|speed| speed.devices));
            let info = RankInfo {
                memory: memory.unwrap_or(own.info.memory),
                memory_pool: None,
                ..own.info
            };
            let mut previews = Vec::new();
            for (network, microseconds, bits) in NETWORKS {
                let link = LinkSpeed {
                    round_trip: quic.round_trip + Duration::from_micros(microseconds),
                    bytes_per_second: quic.bytes_per_second.min(bits / 8.0),
                };
                let machine = |rank: usize| Candidate {
                    name: rank.to_string(),
                    info: info.clone(),
                    speed: devices.map(|devices| Speed {
                        devices,
                        link: (rank > 0).then_some(link),
                    }),
                    ..Default::default()
                };
                for count in RANKS {
                    let preferences = Preferences {
                        stages: preferences.stages.map(|it| it.min(count)),
                        ..preferences
                    };
                    let home = HomeDevices {
                        address: 0,
                        info: info.clone(),
                        speeds: devices,
                    };
                    let problem = Problem::new(
                        measured.workload.clone(),
                        preferences,
                        (0..count).map(machine).collect(),
                        home,
                    )?;
                    previews.push(predict(&problem, network)?);
                }
            }
            Ok(previews)
        })
        .await
    }
}

fn predict(problem: &Problem, network: &str) -> Result<ScalePreview> {
    let too_small = ScalePreview {
        network: network.into(),
        ranks: problem.ranks.len(),
        fits: false,
        stages: 0,
        split: None,
        used_ranks: 0,
        whole_experts: false,
        prefill_tokens_per_second: 0.0,
        decode_tokens_per_second: 0.0,
    };
    let plan = match problem.solve() {
        Err(Error::DoesNotFit { .. }) => return Ok(too_small),
        plan => plan?,
    };
    let stages = problem.describe(&plan);
    Ok(ScalePreview {
        fits: true,
        stages: stages.len(),
        split: stages.first().map(|stage| stage.split),
        used_ranks: stages.iter().map(|stage| stage.ranks.len()).sum(),
        whole_experts: plan.layout.stages[0].experts.split == ExpertCut::WholeExperts,
        prefill_tokens_per_second: QUOTED_PROMPT as f64
            / problem
                .forecast_prefill(&plan.layout, QUOTED_PROMPT)?
                .seconds,
        decode_tokens_per_second: problem.forecast_decode(&plan.layout, 0)?.seconds.recip(),
        ..too_small
    })
}
