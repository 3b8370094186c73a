//! What the library's handle asks of the coordinator actor.

use std::sync::Arc;

use kameo::prelude::*;
use partita_engine::{Recording, Routes, Rows};
use tokio::sync::oneshot;

use super::CoordinatorActor;
use crate::{Explanation, Result, coordinator::recorder::Recorder, scheduler::Sequence};

/// A sequence to generate or score. It carries the channel for its own results.
pub(crate) struct Submit(pub Sequence);

impl Message<Submit> for CoordinatorActor {
    type Reply = ();

    async fn handle(&mut self, Submit(sequence): Submit, _: &mut Context<Self, ()>) {
        self.with_scheduler(|scheduler| scheduler.add(sequence));
    }
}

/// One grouped operation over the ranks.
pub(crate) struct Apply {
    pub layer: usize,
    pub rows: Arc<Rows>,
    pub routes: Arc<Routes>,
    pub reply: oneshot::Sender<Result<Rows>>,
}

impl Message<Apply> for CoordinatorActor {
    type Reply = ();

    async fn handle(&mut self, apply: Apply, _: &mut Context<Self, ()>) {
        // Bad operands must be the caller's error, not the failure of a rank.
        match self
            .home
            .workload
            .layer(apply.layer)
            .and_then(|layer| layer.check(&apply.rows, &apply.routes))
        {
            Ok(()) => self.applies.push_back(apply),
            Err(cause) => drop(apply.reply.send(Err(cause.into()))),
        }
    }
}

/// Starts the traces of all ranks afresh.
pub(crate) struct Record(pub Recording);

impl Message<Record> for CoordinatorActor {
    type Reply = Result<()>;

    async fn handle(
        &mut self,
        Record(recording): Record,
        _: &mut Context<Self, Self::Reply>,
    ) -> Self::Reply {
        let ranks = self.epochs.latest()?.ranks();
        let recorder = Recorder::start(&self.home, ranks, recording).await;
        self.recorder = (recording != Recording::Off).then_some(recorder);
        Ok(())
    }
}

pub(crate) struct Explain;

impl Message<Explain> for CoordinatorActor {
    type Reply = Result<Explanation>;

    async fn handle(&mut self, _: Explain, _: &mut Context<Self, Self::Reply>) -> Self::Reply {
        match &self.recorder {
            Some(recorder) => Ok(recorder.explain(&self.home).await),
            None => Ok(Explanation::default()),
        }
    }
}
