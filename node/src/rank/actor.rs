//! The rank actor. It is the same inside the coordinator and behind a link.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kameo::{mailbox, prelude::*};
use partita_engine::{LoadedHead, LoadedShard, Offload, ShardWeights};
use tokio::time::Instant;

use super::Rank;
use crate::{
    Error, Result,
    protocol::{Answer, HoldingId, Work, malformed},
};

/// A cargo on a device.
pub(crate) enum Held {
    Parcel(LoadedShard),
    Head(LoadedHead),
}

impl Rank {
    /// Arithmetic on the rank's device, after all that it was given before.
    pub(super) async fn compute<T: Send + 'static>(
        &self,
        rows: usize,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.executor
            .compute(rows, job)
            .await
            .map_err(|cause| match cause {
                Error::Stopped => Error::Rank("its device has stopped working".into()),
                cause => cause,
            })
    }
}

#[derive(Actor)]
pub(crate) struct RankActor {
    rank: Rank,
    shard: HashMap<HoldingId, Arc<Held>>,
}

impl RankActor {
    pub(crate) fn start(rank: Rank) -> ActorRef<Self> {
        Self::spawn_with_mailbox(
            Self {
                rank,
                shard: HashMap::new(),
            },
            mailbox::unbounded(),
        )
    }

    /// Moves `cargo` to the device outside the actor, which goes on computing, and hands it over.
    pub(crate) async fn load(
        actor: &ActorRef<Self>,
        rank: &Rank,
        id: HoldingId,
        (cargo, spill): (ShardWeights, Offload),
    ) -> Result<Arc<Held>> {
        let placer = rank.placer.clone();
        let load = move || match cargo {
            ShardWeights::Experts(parcel) => Ok(Held::Parcel(placer.load_shard(&parcel, &spill)?)),
            ShardWeights::Head(head) => Ok(Held::Head(placer.load_head(&head, &spill)?)),
        };
        let held = Arc::new(rank.executor.aside(load).await?);
        actor
            .tell(Hold(id, held.clone()))
            .await
            .map_err(|_| Error::Stopped)?;
        Ok(held)
    }

    fn log_holdings(&self) {
        tracing::debug!("{} holds {} parts", self.rank.info.device, self.shard.len());
    }

    fn held(&self, id: &HoldingId) -> Result<Arc<Held>> {
        let missing = || malformed(format!("it names holding {id}, which was never loaded"));
        self.shard.get(id).cloned().ok_or_else(missing)
    }
}

struct Hold(HoldingId, Arc<Held>);

impl Message<Hold> for RankActor {
    type Reply = ();

    async fn handle(&mut self, Hold(id, held): Hold, _: &mut Context<Self, ()>) {
        self.shard.insert(id, held);
        self.log_holdings();
    }
}

pub(crate) struct Release(pub HoldingId);

impl Message<Release> for RankActor {
    type Reply = ();

    async fn handle(&mut self, Release(id): Release, _: &mut Context<Self, ()>) {
        self.shard.remove(&id);
        self.log_holdings();
    }
}

pub(crate) struct Compute(pub Work);

/// An answer, and how long the rank took over it.
pub(crate) struct Computed {
    pub answer: Answer,
    pub time: Duration,
}

impl Message<Compute> for RankActor {
    type Reply = Result<Computed>;

    async fn handle(&mut self, work: Compute, _: &mut Context<Self, Self::Reply>) -> Self::Reply {
        let Compute(work) = work;
        let held: Vec<_> = match &work {
            Work::Partial { parcels, .. } => parcels.iter().map(|id| self.held(id)).collect(),
            Work::Logits { head, .. } => self.held(head).map(|head| vec![head]),
        }?;
        let start = Instant::now();
        let answer = self
            .rank
            .compute(work.rows().count(), move || compute(&held, &work));
        Ok(Computed {
            answer: answer.await?,
            time: start.elapsed(),
        })
    }
}

fn compute(held: &[Arc<Held>], work: &Work) -> Result<Answer> {
    let mismatch = || malformed("its holdings do not suit its task");
    match work {
        Work::Logits { rows, .. } => match &*held[0] {
            Held::Head(head) => Ok(Answer::Logits(head.logits(rows)?)),
            Held::Parcel(_) => Err(mismatch()),
        },
        Work::Partial { rows, routes, .. } => {
            let mut partials = held.iter().map(|held| match &**held {
                Held::Parcel(parcel) => Ok(parcel.partial(rows, routes)?),
                Held::Head(_) => Err(mismatch()),
            });
            let first = partials.next().ok_or_else(mismatch)??;
            partials
                .try_fold(first, |sum, next| Ok(sum.merge(&next?)?))
                .map(Answer::Partial)
        }
    }
}

impl<M> From<SendError<M, Error>> for Error {
    fn from(error: SendError<M, Error>) -> Self {
        error.err().unwrap_or(Self::Stopped)
    }
}
