//! The actors that run a rank's stages: one for each stage, and one that watches over them.

use std::{collections::BTreeMap, ops::ControlFlow, sync::Arc};

use kameo::{error::Infallible, mailbox, prelude::*};

use super::stage::Stage;
use crate::{
    Error, Result,
    group::Exchanger,
    limits::{MAILBOX_MESSAGES, MAX_BATCHES_IN_FLIGHT},
    protocol::{Address, Epoch, Forward, StageSpec, malformed},
    rank::{Notice, Notices, Shards},
    runtime::OwnedActor,
};

/// Has the stages of the current epoch. It is linked to each, and reports one that fails.
pub(crate) struct PipelineActor {
    exchanger: Exchanger,
    shards: Arc<Shards>,
    notices: Notices,
    stages: BTreeMap<usize, OwnedActor<StageActor>>,
    /// Whether the epoch's weights were released before it began here, as when a loss cuts it short.
    is_over: bool,
    /// Batches from a rank that has learnt of the next epoch before this one has.
    early: Vec<Arrival>,
}

/// The stages to run in an epoch, in place of any before.
pub(crate) struct Install {
    pub epoch: Epoch,
    pub stages: Vec<StageSpec>,
}

/// A batch for one of the stages.
pub(crate) struct Arrival {
    pub from: Address,
    pub epoch: Epoch,
    pub forward: Forward,
}

impl PipelineActor {
    pub(crate) fn start(
        exchanger: Exchanger,
        shards: Arc<Shards>,
        notices: Notices,
    ) -> OwnedActor<Self> {
        let actor = Self {
            exchanger,
            shards,
            notices,
            stages: BTreeMap::new(),
            is_over: false,
            early: Vec::new(),
        };
        OwnedActor::spawn(actor)
    }

    fn epoch(&self) -> Epoch {
        self.exchanger.port.epoch
    }

    fn report(&self, outcome: Result<()>) {
        if let Err(cause) = outcome {
            let _ = self
                .notices
                .try_send(Notice::StageFailed(self.epoch(), cause));
        }
    }

    async fn install(
        &mut self,
        Install { epoch, stages }: Install,
        myself: &ActorRef<Self>,
    ) -> Result<()> {
        self.stages.clear();
        self.exchanger.port.epoch = epoch;
        self.is_over = false;
        for spec in stages {
            let index = spec.index;
            let Some(stage) = Stage::new(spec, self.exchanger.clone(), &self.shards)? else {
                self.is_over = true;
                continue;
            };
            let actor = StageActor {
                stage,
                next: 0,
                waiting: BTreeMap::new(),
            };
            let actor = StageActor::spawn_link_with_mailbox(
                myself,
                actor,
                mailbox::bounded(2 * MAX_BATCHES_IN_FLIGHT),
            )
            .await;
            self.stages.insert(index, OwnedActor(actor));
        }
        std::mem::take(&mut self.early)
            .into_iter()
            .try_for_each(|arrival| self.route(arrival))
    }

    fn route(&mut self, arrival: Arrival) -> Result<()> {
        let (mesh, from) = (&self.exchanger.port.mesh, arrival.from);
        let flood = || malformed("it sends more batches than can be in flight");
        if arrival.epoch > self.epoch() {
            if self.early.len() >= MAILBOX_MESSAGES {
                return mesh.reject(from, flood());
            }
            self.early.push(arrival);
        } else if arrival.epoch == self.epoch() && !self.is_over {
            let Some(stage) = self.stages.get(&arrival.forward.stage) else {
                return mesh.reject(
                    from,
                    malformed("it sends a batch for a stage that is not here"),
                );
            };
            if let Err(SendError::MailboxFull(_)) = stage.0.tell(arrival).try_send() {
                return mesh.reject(from, flood());
            }
        }
        Ok(())
    }
}

impl Actor for PipelineActor {
    type Args = Self;
    type Error = Infallible;

    async fn on_start(actor: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
        Ok(actor)
    }

    async fn on_panic(
        &mut self,
        _: WeakActorRef<Self>,
        panic: PanicError,
    ) -> Result<ControlFlow<ActorStopReason>, Infallible> {
        self.report(Err(Error::Internal(panic.to_string())));
        Ok(ControlFlow::Continue(()))
    }

    async fn on_link_died(
        &mut self,
        _: WeakActorRef<Self>,
        id: ActorId,
        reason: ActorStopReason,
    ) -> Result<ControlFlow<ActorStopReason>, Infallible> {
        if self.stages.values().any(|stage| stage.0.id() == id) {
            let own_error = match &reason {
                ActorStopReason::Panicked(panic) => panic.downcast::<Error>(),
                _ => None,
            };
            self.report(Err(own_error.unwrap_or_else(|| {
                Error::Internal(format!("a stage has stopped: {reason}"))
            })));
        }
        Ok(ControlFlow::Continue(()))
    }
}

impl Message<Install> for PipelineActor {
    type Reply = ();

    async fn handle(&mut self, install: Install, context: &mut Context<Self, ()>) {
        let outcome = self.install(install, context.actor_ref()).await;
        self.report(outcome);
    }
}

impl Message<Arrival> for PipelineActor {
    type Reply = ();

    async fn handle(&mut self, arrival: Arrival, _: &mut Context<Self, ()>) {
        let outcome = self.route(arrival);
        self.report(outcome);
    }
}

/// Runs one stage's batches in order. It dies of the first that fails.
#[derive(Actor)]
struct StageActor {
    stage: Stage,
    next: u64,
    /// Batches that have overtaken another, as when a link between two ranks has just come up.
    waiting: BTreeMap<u64, Arrival>,
}

impl Message<Arrival> for StageActor {
    type Reply = Result<()>;

    async fn handle(&mut self, arrival: Arrival, _: &mut Context<Self, Self::Reply>) -> Result<()> {
        let number = arrival.forward.number;
        if !(self.next..self.next + MAX_BATCHES_IN_FLIGHT as u64).contains(&number) {
            return self.stage.reject(
                arrival.from,
                malformed(format!(
                    "it sends batch {number} where {} is due",
                    self.next
                )),
            );
        }
        self.waiting.insert(number, arrival);
        while let Some(Arrival { from, forward, .. }) = self.waiting.remove(&self.next) {
            self.stage.run(from, forward).await?;
            self.next += 1;
        }
        Ok(())
    }
}
