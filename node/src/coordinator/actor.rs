//! The coordinator actor: schedule a batch, run it, record its tokens, and again.

use std::sync::Arc;

use kameo::{mailbox, prelude::*};
use partita_engine::{Decoder, Recording, Routes, Rows};
use tracing::Instrument;

use super::{
    Setup,
    exchange::Exchanger,
    forward::forward,
    recorder::Recorder,
    table::{Routing, Table},
};
use crate::{
    Error, Explanation, Result,
    protocol::Precision,
    scheduler::{Scheduler, Sequence},
};

#[derive(Actor)]
pub(crate) struct CoordinatorActor {
    setup: Arc<Setup>,
    routing: Arc<Routing>,
    /// `None` without a model.
    decoding: Option<(Decoder, Scheduler)>,
    next_exchange: u64,
    recorder: Option<Recorder>,
    /// Whether a [`Tick`] is in the mailbox.
    ticking: bool,
}

impl CoordinatorActor {
    pub(super) fn start(
        setup: Arc<Setup>,
        routing: Arc<Routing>,
        decoder: Option<Decoder>,
    ) -> ActorRef<Self> {
        let decoding = decoder.zip(setup.capacity().map(Scheduler::new));
        let actor = Self {
            setup,
            routing,
            decoding,
            next_exchange: 0,
            recorder: None,
            ticking: false,
        };
        actor.report();
        // The handle bounds the number of requests.
        Self::spawn_with_mailbox(actor, mailbox::unbounded())
    }

    async fn step(&mut self) -> Result<()> {
        let Self {
            setup,
            routing,
            decoding: Some((decoder, scheduler)),
            next_exchange,
            ..
        } = self
        else {
            return Ok(());
        };
        let Some(batch) = scheduler.schedule() else {
            return Ok(());
        };
        setup.monitor.update(|status| scheduler.report(status));
        let _stepping = routing.stepping.lock().await;
        let table = routing.table.borrow().clone()?;
        let span = tracing::debug_span!("step", rows = batch.rows(), sequences = batch.spans.len());
        let exchanger = Exchanger {
            setup,
            table: &table,
            next_id: next_exchange,
        };
        let logits = forward(exchanger, decoder, batch).instrument(span).await?;
        let before = scheduler.generated();
        scheduler.record(logits);
        inject_faults(setup, &table, before + 1..=scheduler.generated());
        Ok(())
    }

    /// Steps go through the mailbox, so that new requests get in between them.
    fn tick_if_busy(&mut self, myself: &ActorRef<Self>) {
        let busy = self
            .decoding
            .as_ref()
            .is_some_and(|(_, scheduler)| !scheduler.is_idle());
        if busy && !self.ticking {
            self.ticking = myself.tell(Tick).try_send().is_ok();
        }
    }

    fn report(&self) {
        if let Some((_, scheduler)) = &self.decoding {
            self.setup.monitor.update(|status| scheduler.report(status));
        }
    }
}

fn inject_faults(setup: &Setup, table: &Table, tokens: std::ops::RangeInclusive<u64>) {
    for fault in setup
        .faults
        .iter()
        .filter(|fault| tokens.contains(&fault.after_tokens.max(1)))
    {
        let members = table.stages.iter().flatten().map(|post| post.member());
        members
            .filter(|member| member.seat == fault.seat)
            .for_each(|m| m.lose(&"a scripted fault"));
    }
}

/// A sequence to generate or score. It carries the channel for its own results.
pub(crate) struct Submit(pub Sequence);

impl Message<Submit> for CoordinatorActor {
    type Reply = ();

    async fn handle(&mut self, Submit(sequence): Submit, context: &mut Context<Self, ()>) {
        if let Some((_, scheduler)) = &mut self.decoding {
            scheduler.add(sequence);
        }
        self.tick_if_busy(context.actor_ref());
    }
}

struct Tick;

impl Message<Tick> for CoordinatorActor {
    type Reply = ();

    async fn handle(&mut self, _: Tick, context: &mut Context<Self, ()>) {
        if let (Err(cause), Some((_, scheduler))) = (self.step().await, &mut self.decoding) {
            scheduler.fail_all(&cause);
        }
        self.report();
        // A step on one device awaits nothing, and would starve the thread's other tasks.
        tokio::task::yield_now().await;
        self.ticking = false;
        self.tick_if_busy(context.actor_ref());
    }
}

/// One grouped operation over the ranks.
pub(crate) struct Apply {
    pub layer: usize,
    pub rows: Rows,
    pub routes: Routes,
}

impl Message<Apply> for CoordinatorActor {
    type Reply = Result<Rows>;

    async fn handle(&mut self, apply: Apply, _: &mut Context<Self, Self::Reply>) -> Self::Reply {
        let Apply {
            layer,
            rows,
            routes,
        } = apply;
        // Bad operands must be the caller's error, not the failure of a rank.
        self.setup
            .workload
            .layer(layer)?
            .check(&rows, &routes)
            .map_err(Error::from)?;
        let _stepping = self.routing.stepping.lock().await;
        let table = self.routing.table.borrow().clone()?;
        let mut exchanger = Exchanger {
            setup: &self.setup,
            table: &table,
            next_id: &mut self.next_exchange,
        };
        exchanger
            .layer(layer, rows, routes, Precision::Full)
            .await
            .finish()
            .await
    }
}

/// Starts the account of all ranks afresh.
pub(crate) struct Record(pub Recording);

impl Message<Record> for CoordinatorActor {
    type Reply = Result<()>;

    async fn handle(&mut self, record: Record, _: &mut Context<Self, Self::Reply>) -> Self::Reply {
        let table = self.routing.table.borrow().clone()?;
        let recorder = Recorder::start(&self.setup, &table, record.0).await;
        self.recorder = (record.0 != Recording::Off).then_some(recorder);
        Ok(())
    }
}

pub(crate) struct Explain;

impl Message<Explain> for CoordinatorActor {
    type Reply = Result<Explanation>;

    async fn handle(&mut self, _: Explain, _: &mut Context<Self, Self::Reply>) -> Self::Reply {
        match &self.recorder {
            Some(recorder) => Ok(recorder.explain(&self.setup).await),
            None => Ok(Explanation::default()),
        }
    }
}
