//! A cluster's speed without the cluster: the real actors, protocol and QUIC run a model of real
//! shape over shaped links, while each device waits its modelled time in place of computing.

mod device;
mod switch;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use partita_engine::{Cost, Speeds};
use partita_transport::{Endpoint, Keys, Link};
use switch::Switch;
use tokio::sync::watch;

use crate::{
    Builder, Coordinator, Error, Request, Result, Sampling, StageInfo,
    coordinator::{Launch, Options},
    group::{Planning, Slot},
    limits::MAX_TIMEOUT,
    planner::{Preferences, Speed},
    protocol::{LinkSpeed, version},
    rank::{Admission, Connector, Joined, Rank},
    runtime::Task,
    worker::{Dial, Host, serve},
};

/// The clock runs this much slower than the one that it stands for, since its timers are no finer
/// than a millisecond. It never really waits.
const SLOW_MOTION: u32 = 500;

/// Equal machines on one switch. The first is the coordinator's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ModelledCluster {
    /// How many there are.
    pub machines: usize,
    /// What each one's device takes.
    pub cost: Cost,
    /// The round trip of a small message between two of them, the work at both ends included.
    pub round_trip: Duration,
    /// What each one's port carries, each way.
    pub bytes_per_second: f64,
}

/// One request on a [`ModelledCluster`], as it ran and as the planner had predicted it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelledRun {
    /// The plan.
    pub stages: Vec<StageInfo>,
    /// From the request to its first token.
    pub prefill_seconds: f64,
    /// For each further token.
    pub decode_seconds: f64,
    /// The planner's figure for the former.
    pub predicted_prefill_seconds: f64,
    /// The planner's figure for the latter.
    pub predicted_decode_seconds: f64,
}

impl ModelledCluster {
    /// So many machines with this cost, on links with this round trip and bandwidth.
    pub fn new(machines: usize, cost: Cost, round_trip: Duration, bytes_per_second: f64) -> Self {
        Self {
            machines,
            cost,
            round_trip,
            bytes_per_second,
        }
    }

    /// Reads a prompt of `prompt_tokens`, and decodes `new_tokens` more, with `builder`'s model, split
    /// and limits. It reads no weights but embeddings. Call it outside any tokio runtime.
    pub fn run(
        self,
        builder: Builder,
        prompt_tokens: usize,
        new_tokens: usize,
    ) -> Result<ModelledRun> {
        if !(1..=255).contains(&self.machines)
            || !self.cost.is_sound()
            || !(1e3..1e15).contains(&self.bytes_per_second)
        {
            return Err(Error::Settings(format!(
                "there is no such cluster: {self:?}"
            )));
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build();
        let runtime = runtime.map_err(|cause| Error::Internal(cause.to_string()))?;
        runtime.block_on(self.play(builder, prompt_tokens, new_tokens.max(1)))
    }

    async fn play(
        self,
        builder: Builder,
        prompt_tokens: usize,
        new_tokens: usize,
    ) -> Result<ModelledRun> {
        let (switch, keys) = (Switch::new(self), Keys::generate()?);
        let machine = |index| {
            Ok(Machine {
                index,
                switch: switch.clone(),
                keys: keys.clone(),
                rank: device::open(self.cost)?,
            })
        };
        let machines = (0..self.machines)
            .map(machine)
            .collect::<Result<Vec<_>>>()?;
        let _listening = machines[1..]
            .iter()
            .map(Machine::listen)
            .collect::<Result<Vec<_>>>()?;
        let link = LinkSpeed {
            round_trip: self.round_trip,
            bytes_per_second: self.bytes_per_second * switch::GOODPUT,
        };
        let slot = |index: usize| Slot {
            name: index.to_string(),
            share: None,
            memory: None,
            timeout: MAX_TIMEOUT,
            speed: Some(Speed {
                devices: Speeds {
                    in_ram: self.cost,
                    on_gpu: None,
                },
                link: (index > 0).then_some(link),
            }),
            connector: (index > 0).then(|| Arc::new(machines[0].clone()) as _),
            kind: Default::default(),
        };
        let loaded = builder.open()?;
        let slots = (0..self.machines).map(slot).collect();
        let launch = Launch::new(
            loaded.workload.clone(),
            machines[0].rank.clone(),
            slots,
            builder.progress.clone(),
            Default::default(),
        );
        let preferences = Preferences {
            split: builder.split.unwrap_or_default(),
            stages: builder.stages,
            limits: builder.limits,
        };
        let planning = Planning {
            preferences,
            ..Planning::default()
        };
        let (problem, plan) = launch.gather(planning.clone()).await?.plan().await?;
        // The ranks must hear that this visit is over before the next begins.
        tokio::time::sleep(Duration::from_secs(10)).await;

        let running = launch
            .start(Options {
                planning,
                ..Options::default()
            })
            .await?;
        let coordinator =
            Coordinator::new(&running, loaded, &builder, watch::Sender::new(false), None);
        let ask = async |prompt_tokens, tokens| {
            let mut request = Request::new(vec![1; prompt_tokens])
                .max_tokens(tokens)
                .sampling(Sampling::greedy());
            (request.ignore_stop_tokens, request.share_prefix) = (true, false);
            Ok::<_, Error>(
                coordinator
                    .generate(request)
                    .await?
                    .complete()
                    .await?
                    .finish,
            )
        };
        // The links between ranks come up, and find their packet size.
        tokio::time::sleep(MAX_TIMEOUT / 4).await;
        ask(16, 2).await?;
        // Timeouts are that much tighter in slow motion, so the load may have had to begin again.
        let failovers = coordinator.status().failovers;
        let finish = ask(prompt_tokens, 1 + new_tokens).await?;
        let status = coordinator.status();
        if status.failovers > failovers || status.stages != problem.describe(&plan) {
            return Err(Error::Internal(format!(
                "the modelled cluster has left its plan: {status:?}"
            )));
        }
        Ok(ModelledRun {
            stages: status.stages,
            prefill_seconds: (finish.prefill_time / SLOW_MOTION).as_secs_f64(),
            decode_seconds: (finish.decode_time / SLOW_MOTION).as_secs_f64() / new_tokens as f64,
            predicted_prefill_seconds: problem
                .forecast_prefill(&plan.layout, prompt_tokens)?
                .seconds,
            predicted_decode_seconds: problem
                .forecast_decode(&plan.layout, prompt_tokens + new_tokens / 2)?
                .seconds,
        })
    }
}

#[derive(Clone)]
struct Machine {
    index: usize,
    switch: Arc<Switch>,
    keys: Keys,
    rank: Rank,
}

impl Machine {
    fn listen(&self) -> Result<Task> {
        let endpoint = Endpoint::server(self.switch.bind(self.index), &self.keys, version())?;
        let mut machine = self.clone();
        machine.rank.info.socket = Some(Switch::listening_address(self.index));
        Ok(Task::spawn(async move { serve(&endpoint, machine).await }))
    }
}

impl Host for Machine {
    fn arrive(&self) -> Rank {
        self.rank.clone()
    }
}

impl Dial for Machine {
    fn dial(
        &self,
        peer: std::net::SocketAddr,
        _: Option<Keys>,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Link>> {
        Box::pin(async move {
            Ok(
                Endpoint::client(self.switch.bind(self.index), &self.keys, version())?
                    .connect(peer, timeout)
                    .await?,
            )
        })
    }
}

impl Connector for Machine {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        Box::pin(async move {
            let link = self
                .dial(
                    Switch::listening_address(admission.address),
                    None,
                    admission.timeout,
                )
                .await?;
            Ok(Joined {
                handle: admission.greet(link, None).await?,
                ended: std::future::pending().boxed(),
            })
        })
    }
}
