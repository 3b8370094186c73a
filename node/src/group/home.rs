//! The coordinator's own machine.

use std::sync::Arc;

use partita_engine::Workload;

use crate::{
    monitor::Monitor,
    protocol::Address,
    rank::{Admission, Loader, Rank, RankHandle},
    runtime::Executor,
};

/// The checkpoint and the devices that the coordinator always has, whichever ranks are lost.
pub(crate) struct Home {
    pub workload: Arc<Workload>,
    pub monitor: Arc<Monitor>,
    /// For the backbones that the coordinator holds, and the shards that it stands in for.
    pub handle: Arc<RankHandle>,
    pub(super) admission: Admission,
    loader: Loader,
}

impl Home {
    pub(crate) fn new(
        workload: Workload,
        monitor: Arc<Monitor>,
        admission: Admission,
        loader: Loader,
    ) -> Arc<Self> {
        let handle = Arc::new(admission.local(loader.clone()));
        Arc::new(Self {
            workload: workload.into(),
            monitor,
            handle,
            admission,
            loader,
        })
    }

    pub(crate) fn address(&self) -> Address {
        self.admission.address
    }

    pub(crate) fn rank(&self) -> &Rank {
        &self.loader.rank
    }

    pub(crate) fn executor(&self) -> &(dyn Executor + 'static) {
        &*self.loader.rank.executor
    }

    /// Whether the coordinator's thread carries packets.
    pub(crate) fn has_links(&self) -> bool {
        self.admission.coordinator.mesh.has_links()
    }

    /// The same devices as one of the cluster's ranks, which can be lost.
    pub(super) fn own_rank(&self) -> RankHandle {
        self.admission.local(self.loader.clone())
    }
}
