//! A rank as the coordinator sees it, from the moment that it joins until it is lost.

mod admission;
mod probe;
mod remote;
mod shipping;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

pub(crate) use admission::{Admission, Connector, JobTerms, Joined};
use partita_engine::{Backbone, DecoderSite, Offload, ShardWeights};
use remote::Remote;
use shipping::Shipment;
use tokio::sync::{Semaphore, SetOnce, watch};

use super::{Fallback, Loader, Shard};
use crate::{
    Error, Result, TransportError,
    protocol::{Address, Message, Origin, Purpose, RankInfo, ShardId, Weights},
    runtime::Executor,
};

/// A link's window holds three channels' worth, and one of those is kept for rows.
const LOADS_AT_ONCE: usize = 2;

pub(crate) struct RankHandle {
    pub info: RankInfo,
    admission: Admission,
    reach: Reach,
    fate: Arc<Fate>,
    /// Each of its [`ShardHandle`]s has a receiver.
    shards: watch::Sender<()>,
    loads: Semaphore,
    shipped: AtomicU64,
}

/// How a rank's time in the job ends.
#[derive(Default)]
struct Fate {
    /// Set if it has asked to hand over its work.
    leaving: SetOnce<()>,
    loss: SetOnce<Loss>,
}

enum Reach {
    /// In the coordinator's process: it reads the checkpoint itself.
    Local(Box<Loader>),
    Remote(Remote),
}

/// Why a rank was lost.
#[derive(Clone, Debug)]
pub(crate) struct Loss {
    pub cause: String,
    /// Whether it was stopped on purpose, which says nothing against it.
    pub clean: bool,
}

impl Loss {
    /// The reason with which a rank that is told to stop closes its links.
    pub(crate) const STOPPED: &str = "it was stopped";

    pub(crate) fn fault(cause: &dyn ToString) -> Self {
        Self {
            cause: cause.to_string(),
            clean: false,
        }
    }

    fn of(error: &Error) -> Self {
        let stopped =
            |it: &TransportError| matches!(it, TransportError::Closed(why) if why == Self::STOPPED);
        Self {
            cause: error.to_string(),
            clean: matches!(error, Error::Transport(it) if stopped(it)),
        }
    }
}

impl RankHandle {
    fn new(admission: &Admission, info: RankInfo, reach: Reach, fate: Arc<Fate>) -> Self {
        let (admission, loads) = (admission.clone(), Semaphore::new(LOADS_AT_ONCE));
        Self {
            info,
            admission,
            reach,
            fate,
            shards: watch::Sender::new(()),
            loads,
            shipped: 0.into(),
        }
    }

    pub(crate) fn address(&self) -> Address {
        self.admission.address
    }

    /// Whether it is behind a link.
    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.reach, Reach::Remote(_))
    }

    /// Why the rank was lost, if it was. The first cause stands.
    pub(crate) fn loss(&self) -> Option<&Loss> {
        self.fate.loss.get()
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.fate.loss.initialized()
    }

    /// Gives the rank up.
    pub(crate) fn lose(&self, loss: Loss) {
        let _ = self.fate.loss.set(loss);
    }

    /// Waits until the rank is lost, and says why.
    pub(crate) async fn lost(&self) -> &Loss {
        self.fate.loss.wait().await
    }

    /// Waits until the rank asks to hand over its work and go.
    pub(crate) async fn leaving(&self) {
        self.fate.leaving.wait().await;
    }

    /// Waits until the rank holds no weights, so that nothing relies on it.
    pub(crate) async fn emptied(&self) {
        self.shards.closed().await;
    }

    /// The bytes of weights that were sent to it since the last call.
    pub(crate) fn take_shipped(&self) -> u64 {
        self.shipped.swap(0, Relaxed)
    }

    /// Moves experts or a part of the head to the rank; `disk` reads them. `None` means that the
    /// rank is lost, and an error that the fault is on the coordinator's side.
    pub(crate) async fn load(
        self: &Arc<Self>,
        weights: ShardWeights,
        origin: Option<Origin>,
        offload: Offload,
        disk: &(dyn Executor + 'static),
    ) -> Result<Option<ShardHandle>> {
        let _turn = self.loads.acquire().await;
        let shard = self.new_shard();
        let loaded = match &self.reach {
            Reach::Local(loader) => loader.load(shard.id, weights, offload).await.map(|()| true),
            Reach::Remote(remote) => {
                let purpose = Purpose::Load {
                    id: shard.id,
                    offload,
                };
                let weights = Weights::Shard(weights);
                self.ship(remote, purpose, vec![Shipment { weights, origin }], disk)
                    .await
            }
        };
        Ok(loaded?.then_some(shard))
    }

    /// As [`RankHandle::load`], for the `layers` of a stage's backbone. They have `origins` in
    /// the same order, unless they are not the model's.
    pub(crate) async fn load_backbone(
        self: &Arc<Self>,
        layers: Vec<Backbone>,
        origins: Vec<Origin>,
        site: DecoderSite,
        disk: &(dyn Executor + 'static),
    ) -> Result<Option<ShardHandle>> {
        let _turn = self.loads.acquire().await;
        let shard = self.new_shard();
        let loaded = match &self.reach {
            Reach::Local(loader) => loader
                .load_backbone(shard.id, layers, site)
                .await
                .map(|()| true),
            Reach::Remote(remote) => {
                let purpose = Purpose::LoadBackbone {
                    id: shard.id,
                    layers: layers.len(),
                    site,
                };
                let mut origins = origins.into_iter();
                let shipment = |layer| Shipment {
                    weights: Weights::Backbone(layer),
                    origin: origins.next(),
                };
                let shipments = layers.into_iter().map(shipment).collect();
                self.ship(remote, purpose, shipments, disk).await
            }
        };
        Ok(loaded?.then_some(shard))
    }

    /// Has the coordinator's own devices stand in for a lost shard.
    pub(crate) fn stand_in(self: &Arc<Self>, fallback: Fallback) -> Result<ShardHandle> {
        let Reach::Local(loader) = &self.reach else {
            return Err(Error::Internal("a remote rank has no checkpoint".into()));
        };
        let shard = self.new_shard();
        loader
            .shards
            .insert(shard.id, Shard::Fallback(fallback.into()));
        Ok(shard)
    }

    fn new_shard(self: &Arc<Self>) -> ShardHandle {
        ShardHandle {
            rank: self.clone(),
            id: self.admission.next_shard.fetch_add(1, Relaxed),
            alive: watch::Sender::new(()),
            _counted: self.shards.subscribe(),
        }
    }

    /// Says `false` if the rank is lost on the way.
    async fn ship(
        &self,
        remote: &Remote,
        purpose: Purpose,
        shipments: Vec<Shipment>,
        disk: &(dyn Executor + 'static),
    ) -> Result<bool> {
        match shipping::ship(&remote.link, self, purpose, shipments, disk).await {
            Ok(sent) => {
                self.shipped.fetch_add(sent, Relaxed);
                Ok(true)
            }
            Err(cause @ (Error::Transport(_) | Error::Rank(_))) => {
                self.lose(Loss::of(&cause));
                Ok(false)
            }
            Err(ours) => Err(ours),
        }
    }
}

/// Weights that a rank holds for as long as this lives.
pub(crate) struct ShardHandle {
    pub rank: Arc<RankHandle>,
    pub id: ShardId,
    alive: watch::Sender<()>,
    _counted: watch::Receiver<()>,
}

impl ShardHandle {
    /// Ready when this has been dropped.
    pub(crate) fn released(&self) -> impl Future<Output = ()> + use<> {
        let mut alive = self.alive.subscribe();
        async move { drop(alive.changed().await) }
    }
}

impl Drop for ShardHandle {
    fn drop(&mut self) {
        match &self.rank.reach {
            Reach::Local(loader) => loader.shards.release(self.id),
            Reach::Remote(_) if self.rank.is_lost() => {}
            Reach::Remote(_) => {
                let coordinator = &self.rank.admission.coordinator;
                let _ = coordinator.send(self.rank.address(), Message::Release(self.id));
            }
        }
    }
}
