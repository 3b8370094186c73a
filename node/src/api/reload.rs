//! Giving a running job another cluster.

use tokio::sync::{mpsc, oneshot};

use crate::{
    Builder, Cluster, Error, Result,
    cluster::{Ranks, Reception, Topology},
    group::Change,
    planner::Preferences,
};

pub(crate) struct Reloader {
    /// The settings that the job was started with.
    builder: Builder,
    changes: mpsc::Sender<Change>,
    reception: Option<Reception>,
}

impl Reloader {
    pub(super) fn new(
        builder: &Builder,
        changes: mpsc::Sender<Change>,
        reception: Option<Reception>,
    ) -> Self {
        Self {
            builder: builder.clone(),
            changes,
            reception,
        }
    }

    pub(super) async fn reload(&self, cluster: Cluster) -> Result<()> {
        let builder = &self.builder;
        let no_cluster = || Error::Settings("this job was not started on a cluster file".into());
        let first = builder.cluster.as_ref().ok_or_else(no_cluster)?;
        let Ranks {
            slots,
            split,
            stages,
            ..
        } = cluster.ranks(builder.machine)?;
        let names = slots.iter().map(|slot| slot.name.clone()).collect();
        let preferences = Preferences {
            split: builder.split.unwrap_or(split),
            stages: builder.stages.or(stages),
            limits: builder.limits,
        };
        let (reply, outcome) = oneshot::channel();
        let change = Change::Reload {
            slots,
            preferences,
            reply,
        };
        self.changes
            .send(change)
            .await
            .map_err(|_| Error::Stopped)?;
        outcome.await.map_err(|_| Error::Stopped)??;
        if let Some(reception) = &self.reception {
            reception.reserve(names);
        }
        if (&cluster.model, &cluster.load, cluster.job())
            != (&first.model, &first.load, first.job())
        {
            tracing::warn!(
                "the model, how it is loaded, and the [job] change only at the next start"
            );
        }
        Ok(())
    }
}
