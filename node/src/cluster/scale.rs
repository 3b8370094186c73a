//! What more machines like this one would do for a model, predicted without having them.

use std::time::Duration;

use partita_engine::{Cost, ExpertCut, Speeds, Workload};
use serde::Serialize;

use super::{
    loopback::{Loopback, PATIENCE},
    preview::briefly,
};
use crate::{
    Builder, DeviceChoice, Error, Result,
    coordinator::Connector,
    member::{LinkSpeed, Member},
    planner::{Candidate, Forecaster, PROMPT_TOKENS, Planner, Speed},
    rank::Hardware,
};

/// Each network's name, round trip in microseconds, and bits a second.
const NETWORKS: [(&str, u64, f64); 4] = [
    ("Wi-Fi", 4000, 300e6),
    ("1 Gbit/s", 200, 1e9),
    ("10 Gbit/s", 50, 10e9),
    ("100 Gbit/s", 10, 100e9),
];

const RANKS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

/// A rank holds at most so many times its even part, so that all of them are needed.
const SLACK: f64 = 1.1;

/// The predicted speed of some equal machines on one kind of network.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScalePreview {
    /// Such as `Wi-Fi` or `10 Gbit/s`.
    pub network: String,
    /// The number of machines, the coordinator's included.
    pub ranks: usize,
    /// Whether they would hold whole experts, rather than a slice of each.
    pub whole_experts: bool,
    /// For a prompt of 512 tokens.
    pub prefill_tokens_per_second: f64,
    /// For one sequence with a short context.
    pub decode_tokens_per_second: f64,
}

impl Builder {
    /// Predicts 1 to 64 equal machines on Wi-Fi and on three wired networks, with the model spread
    /// over all of them. Each has this `cost` for experts, or else what this machine's processor is
    /// measured to have. It reads no weights.
    pub async fn predict_scale(self, cost: Option<Cost>) -> Result<Vec<ScalePreview>> {
        briefly(async move {
            let builder = self.ranks(1).device(DeviceChoice::Cpu);
            let hardware = builder.topology.seating(builder.machine)?.home;
            let (setup, _) = builder.prepare().await?;
            let devices = match cost {
                None => setup.home.measure(setup.workload.typical_format()).await?,
                Some(in_ram) if in_ram.is_sound() => Speeds {
                    in_ram,
                    on_gpu: None,
                },
                Some(cost) => return Err(Error::Settings(format!("no machine has {cost:?}"))),
            };
            // What QUIC itself costs on this processor, which no network takes away.
            let connection = Loopback(Hardware {
                threads: 1,
                ..hardware
            })
            .connect(PATIENCE)
            .await?;
            let loopback = Member::remote(1, connection.link, PATIENCE)
                .await?
                .measure_link()
                .await?;
            let mut previews = Vec::new();
            for (name, microseconds, bits) in NETWORKS {
                let link = loopback.map(|least| LinkSpeed {
                    round_trip: least.round_trip + Duration::from_micros(microseconds),
                    bytes_per_second: least.bytes_per_second.min(bits / 8.0),
                });
                for ranks in RANKS {
                    previews.push(predict(&setup.workload, devices, (name, link), ranks)?);
                }
            }
            Ok(previews)
        })
        .await
    }
}

fn predict(
    workload: &Workload,
    devices: Speeds,
    (network, link): (&str, Option<LinkSpeed>),
    count: usize,
) -> Result<ScalePreview> {
    let head = workload.layers().len();
    let (head, all) = (
        workload.bytes(head, &workload.whole(head)),
        workload.total_bytes(),
    );
    let machine = |seat: usize| Candidate {
        memory: (SLACK * all as f64 / count as f64) as u64 + if seat == 0 { head } else { 0 },
        speed: Some(Speed {
            devices,
            link: link.filter(|_| seat > 0),
        }),
        ..Default::default()
    };
    let ranks = &Vec::from_iter((0..count).map(machine));
    let (division, plan) = Planner { workload, ranks }.choose(None)?;
    let times = Forecaster::new(workload, ranks).forecast(&plan).whole;
    Ok(ScalePreview {
        network: network.into(),
        ranks: count,
        whole_experts: division.split == ExpertCut::WholeExperts,
        prefill_tokens_per_second: PROMPT_TOKENS / times.prefill,
        decode_tokens_per_second: times.decode.recip(),
    })
}
