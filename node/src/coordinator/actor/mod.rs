//! The coordinator actor: schedule batches, send them off, record their tokens, and again.

mod messages;
mod moving;
mod probe;

use std::{
    collections::VecDeque,
    ops::{ControlFlow, Range},
    sync::{Arc, Mutex},
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesOrdered,
};
use kameo::{error::Infallible, mailbox::Signal, prelude::*};
pub(crate) use messages::{Apply, Explain, Record, Submit};
use partita_engine::Rows;
use probe::probe_when_in_doubt;
use tokio::sync::oneshot;
use tracing::Instrument;

use super::{
    Fault,
    epochs::{Epochs, News},
    recorder::Recorder,
    warm_up::{Due, WarmUp},
};
use crate::{
    Error, Result, Score,
    group::{Home, Table},
    limits::SMALL_ROWS,
    pipeline::Computed,
    rank::{Loss, Notice},
    runtime::{OwnedActor, Task, lock},
    scheduler::{Pipelining, Scheduler},
    worker::Worker,
};

pub(crate) struct CoordinatorActor {
    home: Arc<Home>,
    epochs: Epochs,
    /// `None` without a model. It is shared only with the thread that samples.
    scheduler: Option<Arc<Mutex<Scheduler>>>,
    /// The logits of the batches in flight, oldest first.
    batches: FuturesOrdered<BoxFuture<'static, Result<Computed>>>,
    next_batch: u64,
    /// Grouped operations wait here until they are done. The first may be `applying`.
    applies: VecDeque<Apply>,
    applying: Option<BoxFuture<'static, Result<Rows>>>,
    /// Keeps the latest probe from counting as abandoned.
    probe: Option<oneshot::Receiver<Result<Score>>>,
    recorder: Option<Recorder>,
    /// Present while new backbones catch up with the running requests.
    warm_up: Option<WarmUp>,
    /// The version of the last table whose warm-up has failed, and is not tried again.
    failed_warm_up: Option<u64>,
    faults: Vec<Fault>,
    worker: Worker,
    probing: Option<Task>,
}

impl CoordinatorActor {
    pub(super) fn start(
        home: Arc<Home>,
        worker: Worker,
        epochs: Epochs,
        scheduler: Option<Scheduler>,
        faults: Vec<Fault>,
    ) -> OwnedActor<Self> {
        let actor = Self {
            scheduler: scheduler.map(|scheduler| Arc::new(scheduler.into())),
            batches: FuturesOrdered::new(),
            next_batch: 0,
            applies: VecDeque::new(),
            applying: None,
            probe: None,
            recorder: None,
            warm_up: None,
            failed_warm_up: None,
            probing: None,
            home,
            epochs,
            faults,
            worker,
        };
        actor.report();
        OwnedActor::spawn(actor)
    }

    fn with_scheduler<T>(&self, act: impl FnOnce(&mut Scheduler) -> T) -> Option<T> {
        self.scheduler
            .as_ref()
            .map(|scheduler| act(&mut lock(scheduler)))
    }

    fn report(&self) {
        self.with_scheduler(|scheduler| self.home.monitor.scheduled(scheduler.counters()));
    }

    /// Takes up the latest table if its time has come, and starts what work there is room for.
    async fn advance(&mut self) -> Result<()> {
        let latest = self.epochs.latest()?;
        let running = self.with_scheduler(|scheduler| scheduler.counters().running);
        let is_idle = running.unwrap_or(0) == 0;
        let due = match self.epochs.is_outdated(&latest, is_idle) {
            true => Due::Move,
            false => self.follow_warm_up(&latest)?,
        };
        if due != Due::Step && (!self.batches.is_empty() || self.applying.is_some()) {
            return Ok(());
        }
        match due {
            Due::Step => {}
            Due::Turn => self.take_warm_up_turn().await?,
            Due::Move => {
                self.abandon_epoch();
                if !latest.is_usable() {
                    return Ok(());
                }
                self.begin_epoch(&latest)?;
            }
        }
        self.dispatch();
        Ok(())
    }

    fn begin_epoch(&mut self, table: &Arc<Table>) -> Result<()> {
        let needs_final_rows = self.with_scheduler(|scheduler| {
            scheduler.speculator.change_plan(table.uses_gpu());
            scheduler.speculator.needs_final_rows()
        });
        let keeps_cache = self
            .epochs
            .begin(table.clone(), needs_final_rows == Some(true))?;
        if !keeps_cache {
            self.take_up_cache_of(table);
        }
        self.warm_up = None;
        Ok(())
    }

    /// Starts the next grouped operation, and as many batches as the pipeline has room for.
    fn dispatch(&mut self) {
        let Some(pipeline) = self.epochs.current() else {
            return;
        };
        if self.applying.is_none()
            && let Some(apply) = self.applies.front()
        {
            let (rows, routes) = (apply.rows.clone(), apply.routes.clone());
            self.applying = Some(pipeline.clone().apply(apply.layer, rows, routes).boxed());
        }
        let Some(scheduler) = &self.scheduler else {
            return;
        };
        let pipelining = Pipelining {
            stages: pipeline.width(),
            on_gpus: pipeline.is_on_gpus(),
        };
        while let Some(batch) = lock(scheduler).schedule(pipelining) {
            let span =
                tracing::debug_span!("step", rows = batch.rows(), sequences = batch.spans.len());
            let computed = pipeline.clone().forward(self.next_batch, batch);
            self.batches.push_back(computed.instrument(span).boxed());
            self.next_batch += 1;
        }
    }

    /// Drops the work in flight. It is done again in the next epoch.
    fn abandon_epoch(&mut self) {
        self.batches = FuturesOrdered::new();
        self.applying = None;
        self.next_batch = 0;
        self.with_scheduler(Scheduler::roll_back);
        self.epochs.end();
    }

    fn fail_requests(&mut self, cause: &Error) {
        self.abandon_epoch();
        self.warm_up = None;
        self.with_scheduler(|scheduler| scheduler.fail_all(cause));
        self.applies
            .drain(..)
            .for_each(|apply| drop(apply.reply.send(Err(cause.clone()))));
    }

    /// A step has failed on the coordinator itself. The job counts as unavailable until one succeeds.
    fn fail_step(&mut self, cause: &Error) {
        if self.scheduler.is_some() {
            self.home.monitor.step_ended(Some(cause.to_string()));
        }
        self.fail_requests(cause);
    }

    /// Samples from the logits of the oldest batch, and drafts what may follow.
    async fn record(&mut self, Computed { logits, final_rows }: Computed) -> Result<()> {
        let Some(scheduler) = self.scheduler.clone() else {
            return Ok(());
        };
        self.home.monitor.step_ended(None);
        let is_slow = logits.count() > SMALL_ROWS || lock(&scheduler).may_take_long();
        let record = move || Ok(lock(&scheduler).record(logits, final_rows));
        self.warm_up.iter_mut().for_each(WarmUp::stepped);
        let executor = self.home.executor();
        let tokens = if is_slow && self.home.has_links() {
            executor.aside(record).await?
        } else {
            record()?
        };
        self.inject_faults(tokens);
        Ok(())
    }

    /// Loses the ranks that a test has scripted to go after one of these `tokens`.
    fn inject_faults(&self, tokens: Range<u64>) {
        for fault in self
            .faults
            .iter()
            .filter(|fault| tokens.contains(&(fault.after_tokens.max(1) - 1)))
        {
            let ranks = self
                .epochs
                .current()
                .into_iter()
                .flat_map(|it| it.table.ranks());
            let victims = ranks.filter(|rank| {
                rank.address() == fault.rank && !Arc::ptr_eq(rank, &self.home.handle)
            });
            victims.for_each(|rank| rank.lose(Loss::fault(&"a scripted fault")));
        }
    }

    fn handle_notice(&mut self, notice: Notice) {
        match notice {
            Notice::StageFailed(epoch, _) if epoch != self.epochs.number() => {}
            Notice::StageFailed(_, cause) | Notice::ShardFailed(cause) => self.fail_step(&cause),
            Notice::PeerLost(pair) => {
                if self
                    .epochs
                    .current()
                    .is_some_and(|it| it.table.pairs(&self.home).contains(&pair))
                {
                    self.abandon_epoch();
                }
            }
        }
    }
}

impl Actor for CoordinatorActor {
    type Args = Self;
    type Error = Infallible;

    async fn on_start(mut actor: Self, myself: ActorRef<Self>) -> Result<Self, Infallible> {
        actor.probing = Some(Task::spawn(probe_when_in_doubt(
            actor.home.clone(),
            myself.downgrade(),
        )));
        Ok(actor)
    }

    async fn on_panic(
        &mut self,
        _: WeakActorRef<Self>,
        panic: PanicError,
    ) -> Result<ControlFlow<ActorStopReason>, Infallible> {
        self.fail_step(&Error::Internal(panic.to_string()));
        Ok(ControlFlow::Continue(()))
    }

    /// Keeps the pipeline going until the next message comes.
    async fn next(
        &mut self,
        _: WeakActorRef<Self>,
        mailbox: &mut MailboxReceiver<Self>,
    ) -> Result<Option<Signal<Self>>, Infallible> {
        loop {
            // Requests that came together start together.
            if let Ok(signal) = mailbox.try_recv() {
                return Ok(Some(signal));
            }
            if let Err(cause) = self.advance().await {
                self.fail_requests(&cause);
            }
            self.report();
            tokio::select! {
                biased;
                signal = mailbox.recv() => return Ok(signal),
                Some(computed) = self.batches.next() => {
                    if let Err(cause) = async { self.record(computed?).await }.await {
                        self.fail_step(&cause);
                    }
                    self.report();
                    // Steps on one thread never leave it idle, which would starve its timers.
                    tokio::task::yield_now().await;
                }
                Some(output) = OptionFuture::from(self.applying.as_mut()) => {
                    self.applying = None;
                    self.applies.pop_front().map(|apply| apply.reply.send(output));
                }
                news = self.epochs.news() => {
                    if let News::Loss = news {
                        self.abandon_epoch();
                    }
                }
                Some(notice) = self.worker.notices.recv() => self.handle_notice(notice),
            }
        }
    }
}
