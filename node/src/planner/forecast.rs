//! The cost model: how long a plan takes to decode a token and to prefill a prompt.

use partita_engine::{Assignment, Cost, ExpertLayer, ExpertPlan, Part, Piece, Speeds, Workload};
use rand::{SeedableRng, rngs::ChaCha8Rng, seq::index::sample};

use super::{Candidate, Speed, fill::Vessel};
use crate::protocol::Precision;

/// The request that plans are chosen for.
pub(crate) const PROMPT_TOKENS: f64 = 512.0;
const ANSWER_TOKENS: f64 = 128.0;

/// Random routings tried per layer: with whole experts, the unluckiest rank sets the pace.
const SAMPLES: usize = 8;

/// What the coordinator's one thread spends on each rank of an exchange, however small.
const MESSAGE_SECONDS: f64 = 20e-6;

/// Stands in where nothing was measured, and then only equals are compared.
const UNMEASURED: Cost = Cost {
    fixed: 0.0,
    per_byte: 1e-10,
    per_operation: 1e-11,
};

/// Predicted seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Times {
    /// For one token.
    pub decode: f64,
    /// For [`PROMPT_TOKENS`] tokens.
    pub prefill: f64,
}

impl Times {
    fn request_seconds(&self) -> f64 {
        self.prefill + ANSWER_TOKENS * self.decode
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Forecast {
    pub whole: Times,
    /// The time that each rank and its link are busy.
    pub ranks: Vec<Times>,
}

impl Forecast {
    pub(super) fn request_seconds(&self) -> f64 {
        self.whole.request_seconds()
    }
}

/// What one rank does in one exchange.
#[derive(Clone, Copy, Default)]
struct Errand {
    rank: usize,
    sent: f64,
    returned: f64,
    bytes: f64,
    operations: f64,
}

pub(crate) struct Forecaster<'a> {
    workload: &'a Workload,
    ranks: &'a [Candidate],
    /// The coordinator's own port is taken to be as fast as its best link.
    port_speed: f64,
}

impl<'a> Forecaster<'a> {
    pub(crate) fn new(workload: &'a Workload, ranks: &'a [Candidate]) -> Self {
        let links = ranks.iter().filter_map(|rank| rank.speed?.link);
        let port_speed = links.map(|link| link.bytes_per_second).fold(1.0, f64::max);
        Self {
            workload,
            ranks,
            port_speed,
        }
    }

    pub(crate) fn forecast(&self, plan: &ExpertPlan) -> Forecast {
        let trunk = self.trunk();
        let mut whole = Times {
            decode: trunk.decode,
            prefill: 0.0,
        };
        let mut ranks = vec![Times::default(); self.ranks.len()];
        let rng = &mut ChaCha8Rng::seed_from_u64(0);
        let held = plan.bytes(self.workload, self.ranks.len());
        let on_gpu =
            |(rank, held): (&Candidate, u64)| rank.gpu_room.min(held) as f64 / held.max(1) as f64;
        let on_gpu = &Vec::from_iter(self.ranks.iter().zip(held).map(on_gpu));
        for (stage, assignments) in plan.units().iter().enumerate() {
            let (prefill, decodes) = self.errands(stage, assignments, rng);
            // The decoder attends to one half of a prompt while the ranks work on the other.
            let attention = trunk.prefill / plan.units().len() as f64;
            whole.prefill += self.exchange(&prefill, on_gpu, attention, |r, time| {
                ranks[r].prefill += time
            });
            for errands in &decodes {
                let weight = 1.0 / decodes.len() as f64;
                let busy = |rank: usize, time: f64| ranks[rank].decode += weight * time;
                whole.decode += weight * self.exchange(errands, on_gpu, 0.0, busy);
            }
        }
        Forecast { whole, ranks }
    }

    /// A rank's time for a request, as two lines in its share of slices: while they fit on its GPU,
    /// if it has one, and then in RAM.
    pub(super) fn vessels(&self, rank: usize) -> [Vessel; 2] {
        let Candidate {
            memory, gpu_room, ..
        } = self.ranks[rank];
        let (on_gpu, bytes) = (
            gpu_room > 0,
            if gpu_room > 0 {
                gpu_room.min(memory)
            } else {
                memory
            },
        );
        let first = self.vessel(rank, f64::from(u8::from(on_gpu)), bytes);
        let base = first.level(first.room.min(1.0));
        [
            first,
            Vessel {
                base,
                ..self.vessel(rank, 0.0, memory - bytes)
            },
        ]
    }

    fn vessel(&self, rank: usize, on_gpu: f64, bytes: u64) -> Vessel {
        let (mut idle, mut full) = (Times::default(), Times::default());
        for (layer, routes) in self.workload.layers() {
            let pieces = layer.pieces();
            let decode = errand(rank, layer, &pieces, *routes, 1.0);
            let prefill = errand(rank, layer, &pieces, *routes, PROMPT_TOKENS);
            let empty = |errand| {
                self.seconds(
                    &Errand {
                        bytes: 0.0,
                        operations: 0.0,
                        ..errand
                    },
                    on_gpu,
                )
            };
            idle.decode += empty(decode);
            idle.prefill += empty(prefill);
            full.decode += self.seconds(&decode, on_gpu);
            full.prefill += self.seconds(&prefill, on_gpu);
        }
        let attention = if self.speed(rank).link.is_none() {
            self.trunk().prefill
        } else {
            0.0
        };
        Vessel {
            base: idle.request_seconds() + attention,
            slope: (full.request_seconds() - idle.request_seconds()).max(1e-9),
            room: bytes as f64 / self.workload.total_bytes().max(1) as f64,
        }
    }

    fn speed(&self, rank: usize) -> Speed {
        let devices = Speeds {
            in_ram: UNMEASURED,
            on_gpu: None,
        };
        self.ranks[rank].speed.unwrap_or(Speed {
            devices,
            link: None,
        })
    }

    /// The decoder's own time, at the speed of the rank that shares its device.
    fn trunk(&self) -> Times {
        let mut speeds = self.ranks.iter().filter_map(|rank| rank.speed);
        let own = speeds.find(|speed| speed.link.is_none());
        let (Some(model), Some(Speed { devices, .. })) = (self.workload.model(), own) else {
            return Times::default();
        };
        let (cost, bytes) = (
            devices.on_gpu.unwrap_or(devices.in_ram),
            model.backbone_bytes() as f64,
        );
        let seconds = |rows: f64| cost.seconds(bytes, model.trunk_operations(rows as usize) as f64);
        Times {
            decode: seconds(1.0),
            prefill: seconds(PROMPT_TOKENS),
        }
    }

    /// A stage's errands in prefill, and in each of some decode steps.
    fn errands(
        &self,
        stage: usize,
        assignments: &[Assignment],
        rng: &mut ChaCha8Rng,
    ) -> (Vec<Errand>, Vec<Vec<Errand>>) {
        let Some((layer, routes)) = self.workload.layers().get(stage) else {
            let head: Vec<_> = assignments
                .iter()
                .map(|a| self.head_errand(stage, a))
                .collect();
            return (head.clone(), vec![head]);
        };
        let held = assignments
            .iter()
            .filter_map(|Assignment { rank, part }| match part {
                Part::Pieces(pieces) => Some((*rank, pieces)),
                Part::Tokens(_) => None,
            });
        let prefill = held
            .clone()
            .map(|(rank, p)| errand(rank, layer, p, *routes, PROMPT_TOKENS));
        let experts = layer.experts().len();
        let decode = |_| {
            let routed = sample(rng, experts, experts.min(*routes)).into_vec();
            let visit = |(rank, pieces): (usize, &Vec<Piece>)| {
                let hit = pieces.iter().filter(|piece| routed.contains(&piece.expert));
                let hit: Vec<_> = hit.cloned().collect();
                (!hit.is_empty()).then(|| errand(rank, layer, &hit, experts, 1.0))
            };
            held.clone().filter_map(visit).collect()
        };
        (prefill.collect(), (0..SAMPLES).map(decode).collect())
    }

    fn head_errand(&self, stage: usize, Assignment { rank, part }: &Assignment) -> Errand {
        let tokens = if let Part::Tokens(tokens) = part {
            tokens.len() as f64
        } else {
            0.0
        };
        let hidden = self
            .workload
            .model()
            .map_or(0.0, |model| model.hidden() as f64);
        let bytes = self.workload.bytes(stage, part) as f64;
        let operations = 2.0 * hidden * tokens;
        Errand {
            rank: *rank,
            sent: 4.0 * hidden,
            returned: 4.0 * tokens,
            bytes,
            operations,
        }
    }

    /// For a rank that has the part `on_gpu` of its weights on its GPU.
    fn seconds(&self, errand: &Errand, on_gpu: f64) -> f64 {
        let Speed {
            devices: Speeds {
                in_ram,
                on_gpu: gpu,
            },
            link,
        } = self.speed(errand.rank);
        let travel = link.map_or(0.0, |link| {
            link.round_trip.as_secs_f64() + (errand.sent + errand.returned) / link.bytes_per_second
        });
        let [gpu, cpu] =
            [gpu.unwrap_or(in_ram), in_ram].map(|it| it.seconds(errand.bytes, errand.operations));
        travel + on_gpu * gpu + (1.0 - on_gpu) * cpu
    }

    /// The time until the last answer is in, while the decoder's device has `other` work as well.
    fn exchange(
        &self,
        errands: &[Errand],
        on_gpu: &[f64],
        other: f64,
        mut busy: impl FnMut(usize, f64),
    ) -> f64 {
        let (mut last, mut queue) = (other, 0.0);
        for errand in errands {
            let seconds = self.seconds(errand, on_gpu[errand.rank]);
            busy(errand.rank, seconds);
            if self.speed(errand.rank).link.is_none() {
                last = last.max(seconds + other);
            } else {
                // All rows leave through the coordinator's one port, and all answers come in by it.
                last = last.max(queue + seconds);
                queue += MESSAGE_SECONDS + errand.sent.max(errand.returned) / self.port_speed;
            }
        }
        last
    }
}

/// The expected errand for `pieces` when each of `rows` rows takes `routes` experts at random.
fn errand(rank: usize, layer: &ExpertLayer, pieces: &[Piece], routes: usize, rows: f64) -> Errand {
    let experts = layer.experts().len() as f64;
    let takes_expert = (routes as f64 / experts).min(1.0);
    let visits_rank = 1.0 - (1.0 - takes_expert).powi(pieces.len() as i32);
    let bytes: usize = pieces.iter().map(|piece| layer.bytes(piece)).sum();
    let columns = |p: &Piece| p.columns.len() * layer.experts()[p.expert].linears().count();
    let weights = pieces.iter().map(columns).sum::<usize>() * layer.hidden();
    let sent = rows
        * visits_rank
        * Precision::of_step(layer, rows as usize).row_bytes(layer.hidden()) as f64;
    Errand {
        rank,
        sent,
        returned: sent,
        bytes: bytes as f64 * (1.0 - (1.0 - takes_expert).powf(rows)),
        operations: 2.0 * rows * takes_expert * weights as f64,
    }
}
