//! A rank as the coordinator sees it, from the moment that it joins until it is lost.

mod probe;
mod remote;
mod shipping;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures::{FutureExt, future::BoxFuture};
use kameo::actor::ActorRef;
use partita_engine::{Format, Offload, Recording, ShardWeights, Speeds, Trace};
use partita_transport::Link;
pub(crate) use probe::LinkSpeed;
use remote::Remote;
use tokio::sync::{Semaphore, SetOnce};

use crate::{
    Error, Result,
    protocol::{HoldingId, RankInfo, Ticket, Work},
    rank::{Compute, Computed, Held, Rank, RankActor, Release},
    runtime::Executor,
};

/// A link's window holds three channels' worth, and one of those is kept for rows.
const LOADS_AT_ONCE: usize = 2;

pub(crate) struct Member {
    /// Its place in the cluster's list of ranks, which is also its place in the reduce.
    pub seat: usize,
    pub info: RankInfo,
    reach: Reach,
    loss: Loss,
    loads: Semaphore,
    next_holding: AtomicU64,
    shipped: AtomicU64,
}

enum Reach {
    /// Inside the coordinator: no network.
    Own(ActorRef<RankActor>, Box<Rank>),
    Remote(Remote),
}

/// Why a member was lost, once it is. The first cause stands.
#[derive(Clone, Default)]
struct Loss(Arc<SetOnce<String>>);

impl Loss {
    fn record(&self, cause: &dyn ToString) {
        let _ = self.0.set(cause.to_string());
    }

    async fn wait(&self) -> String {
        self.0.wait().await.clone()
    }
}

impl Member {
    pub(crate) fn own(seat: usize, rank: Rank) -> Self {
        let info = rank.info.clone();
        Self::new(
            seat,
            info,
            Reach::Own(RankActor::start(rank.clone()), rank.into()),
            Loss::default(),
        )
    }

    /// Greets the rank at the other end of `link`.
    pub(crate) async fn remote(
        seat: usize,
        link: Link,
        patience: std::time::Duration,
    ) -> Result<Self> {
        let loss = Loss::default();
        let (remote, info) = Remote::greet(link, patience, loss.clone()).await?;
        Ok(Self::new(seat, info, Reach::Remote(remote), loss))
    }

    fn new(seat: usize, info: RankInfo, reach: Reach, loss: Loss) -> Self {
        let loads = Semaphore::new(LOADS_AT_ONCE);
        Self {
            seat,
            info,
            reach,
            loss,
            loads,
            next_holding: 0.into(),
            shipped: 0.into(),
        }
    }

    fn link(&self) -> Option<&Link> {
        match &self.reach {
            Reach::Own(..) => None,
            Reach::Remote(remote) => Some(&remote.link),
        }
    }

    /// Why the member was lost, if it was.
    pub(crate) fn loss(&self) -> Option<String> {
        self.loss.0.get().cloned()
    }

    /// The bytes of weights that were sent to it since the last call.
    pub(crate) fn take_shipped(&self) -> u64 {
        self.shipped.swap(0, Relaxed)
    }

    /// Gives the member up.
    pub(crate) fn lose(&self, cause: &dyn ToString) {
        self.loss.record(cause);
    }

    /// Waits until the member is lost, and says why.
    pub(crate) async fn lost(&self) -> String {
        self.loss.wait().await
    }

    /// Sends `work` off now; the answer has `width` values a row. `None` means the member is lost.
    pub(crate) async fn start(
        &self,
        ticket: Ticket,
        work: Work,
        width: usize,
    ) -> BoxFuture<'static, Option<Computed>> {
        match &self.reach {
            Reach::Remote(remote) => remote.start(ticket, work, width).map(Result::ok).boxed(),
            Reach::Own(actor, _) => {
                let (reply, loss) = (actor.ask(Compute(work)).enqueue().await, self.loss.clone());
                let computed = async { Ok::<_, Error>(reply.map_err(|_| Error::Stopped)?.await?) };
                computed
                    .map(move |computed| computed.inspect_err(|e| loss.record(e)).ok())
                    .boxed()
            }
        }
    }

    /// Moves `cargo` to the rank. `None` means that the member is lost; an error, that the fault is
    /// on the coordinator's side. `reader` reads the weights.
    pub(crate) async fn load(
        self: &Arc<Self>,
        cargo: ShardWeights,
        spill: Offload,
        reader: &(dyn Executor + 'static),
    ) -> Result<Option<Holding>> {
        let _turn = self.loads.acquire().await;
        let id = self.next_holding.fetch_add(1, Relaxed);
        let resident = match &self.reach {
            Reach::Own(actor, rank) => {
                Some(RankActor::load(actor, rank, id, (cargo, spill)).await?)
            }
            Reach::Remote(remote) => {
                match shipping::ship(&remote.link, id, (&cargo, spill), self.info.caches, reader)
                    .await
                {
                    Ok(sent) => {
                        self.shipped.fetch_add(sent, Relaxed);
                        None
                    }
                    Err(cause @ (Error::Transport(_) | Error::Rank(_))) => {
                        self.lose(&cause);
                        return Ok(None);
                    }
                    Err(ours) => return Err(ours),
                }
            }
        };
        Ok(Some(Holding {
            member: self.clone(),
            id,
            resident,
        }))
    }

    /// Times the rank's devices on weights in `format`.
    pub(crate) async fn measure(&self, format: Format) -> Result<Speeds> {
        match &self.reach {
            Reach::Own(_, rank) => rank.measure(format).await,
            Reach::Remote(remote) => probe::device(&remote.link, format).await,
        }
    }

    /// Has a remote rank begin a new account, and says whether it has.
    pub(crate) async fn record(&self, recording: Recording) -> bool {
        let Some(link) = self.link() else {
            return false;
        };
        probe::record(link, recording).await.is_ok()
    }

    /// A remote rank's account, unless it is lost.
    pub(crate) async fn trace(&self) -> Option<Trace> {
        probe::account(self.link()?).await.ok()
    }

    /// Times the link, if there is one.
    pub(crate) async fn measure_link(&self) -> Result<Option<LinkSpeed>> {
        match self.link() {
            Some(link) => probe::link(link).await.map(Some),
            None => Ok(None),
        }
    }
}

/// Weights that a member holds for as long as this lives.
pub(crate) struct Holding {
    pub member: Arc<Member>,
    pub id: HoldingId,
    /// The weights themselves, if they are on the decoder's own device.
    pub resident: Option<Arc<Held>>,
}

impl Drop for Holding {
    fn drop(&mut self) {
        match &self.member.reach {
            Reach::Own(actor, _) => drop(actor.tell(Release(self.id)).try_send()),
            Reach::Remote(remote) => remote.release(self.id),
        }
    }
}
