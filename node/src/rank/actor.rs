//! The rank actor, which computes partials and logits. It is the same wherever the rank is.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use kameo::{error::Infallible, prelude::*};
use partita_engine::{Partial, Routes, Rows};
use tracing::Instrument;

use super::{Notice, Notices, Rank, Shard, Shards, Timed};
use crate::{
    Error, Result,
    limits::SMALL_ROWS,
    mesh::Port,
    protocol::{self, Address, Epoch, Mail, Precision, Tag, Tensor, Work, malformed},
};

pub(crate) struct RankActor {
    pub rank: Rank,
    pub shards: Arc<Shards>,
    pub port: Port,
    pub notices: Notices,
}

impl RankActor {
    /// Checks `work` against the shards that it names. `None` if one of them is gone.
    fn check(&self, work: Work) -> Result<Option<Job>> {
        let shards = work.shards().iter().map(|&id| self.shards.get(id));
        let Some(shards) = shards.collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(None);
        };
        let precision = work.rows().precision();
        let (rows, routes) = match work {
            Work::Logits { rows, .. } => (rows.decode()?, None),
            Work::Partial { rows, routes, .. } => (rows.decode()?, Some(routes.decode()?)),
        };
        let suits = |shard: &Shard| match shard {
            Shard::Experts(_) => routes.is_some(),
            Shard::Head(_) => routes.is_none(),
            Shard::Fallback(_) => true,
            Shard::Backbone(_) => false,
        };
        if shards.is_empty() || !shards.iter().all(suits) {
            return Err(malformed("its shards do not suit its work"));
        }
        Ok(Some(Job {
            shards,
            rows,
            routes,
            precision,
        }))
    }

    async fn answer(
        &self,
        Compute {
            from,
            epoch,
            tag,
            work,
        }: Compute,
    ) -> Result<()> {
        let job = match self.check(work) {
            Ok(Some(job)) => job,
            Ok(None) => return Ok(()),
            Err(cause) => return self.port.mesh.reject(from, cause),
        };
        let rows = job.rows.count();
        self.port.mesh.flush().await;
        let answer = if matches!(job.shards[0], Shard::Fallback(_)) {
            let answer = self.rank.executor.aside(move || job.run()).await;
            answer.map(|value| Timed {
                value,
                time: Duration::ZERO,
            })
        } else {
            self.rank.compute(rows, move || job.run()).await
        };
        let Timed { value, time } = match answer {
            Err(cause) if cause.is_bad_operand() => return self.port.mesh.reject(from, cause),
            answer => answer?,
        };
        if rows <= SMALL_ROWS && from != self.port.address {
            self.rank.executor.expect_packet();
        }
        self.port
            .in_epoch(epoch)
            .send(from, protocol::Message::Mail(tag, value.into_mail(time)))
    }
}

impl Actor for RankActor {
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
        let _ = self
            .notices
            .try_send(Notice::ShardFailed(Error::Internal(panic.to_string())));
        Ok(ControlFlow::Continue(()))
    }
}

/// A request, which is answered with mail to the rank that it is `from`.
pub(crate) struct Compute {
    pub from: Address,
    pub epoch: Epoch,
    pub tag: Tag,
    pub work: Work,
}

impl Message<Compute> for RankActor {
    type Reply = ();

    async fn handle(&mut self, request: Compute, _: &mut Context<Self, ()>) {
        let span = tracing::debug_span!("exchange", from = request.from, tag = ?request.tag);
        if let Err(cause) = self.answer(request).instrument(span).await {
            let _ = self.notices.try_send(Notice::ShardFailed(cause));
        }
    }
}

struct Job {
    shards: Vec<Shard>,
    rows: Arc<Rows>,
    /// `None` for logits.
    routes: Option<Arc<Routes>>,
    precision: Precision,
}

enum Answer {
    Partial(Partial, Precision),
    Logits(Rows),
}

impl Job {
    fn run(self) -> Result<Answer> {
        let Self {
            shards,
            rows,
            routes,
            precision,
        } = self;
        let unsuited = || Error::Internal("a shard was given the wrong work".into());
        let Some(routes) = routes else {
            return match &shards[0] {
                Shard::Head(head) => Ok(Answer::Logits(head.logits(&rows)?)),
                Shard::Fallback(lost) => lost.logits(&rows).map(Answer::Logits),
                _ => Err(unsuited()),
            };
        };
        let partial = |shard: &Shard| match shard {
            Shard::Experts(experts) => Ok(experts.partial(&rows, &routes)?),
            Shard::Fallback(lost) => lost.partial(&rows, &routes),
            _ => Err(unsuited()),
        };
        let mut sum = partial(&shards[0])?;
        for shard in &shards[1..] {
            sum = sum.merge(&partial(shard)?)?;
        }
        Ok(Answer::Partial(sum, precision))
    }
}

impl Answer {
    fn into_mail(self, time: Duration) -> Mail {
        match self {
            Self::Partial(partial, precision) => {
                Mail::Partial(Tensor::new(partial, precision), time)
            }
            Self::Logits(logits) => Mail::Rows(Tensor::new(logits, Precision::Full), time),
        }
    }
}
