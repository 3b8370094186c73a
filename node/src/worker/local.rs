//! A rank on a thread of the coordinator's process, as for a second GPU. Its rows cross no network.

use futures::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use super::Worker;
use crate::{
    Error, Result,
    mesh::Port,
    rank::{Admission, Connector, Hardware, Joined, Loss, Notice},
    runtime::on_own_thread,
};

pub(crate) struct Local(pub Hardware);

impl Connector for Local {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        let (hardware, first_shard) = (self.0.clone(), admission.hello().first_shard);
        let port = Port::new(admission.coordinator.mesh.clone(), admission.address);
        let (opened, loader) = oneshot::channel();
        let (mut ending, ended) = oneshot::channel();
        let work = async move {
            let mut worker = match hardware.open(false) {
                Ok(rank) => Worker::start(rank, port, first_shard, None),
                Err(cause) => return drop(opened.send(Err(cause))),
            };
            drop(opened.send(Ok(worker.loader.clone())));
            tokio::select! {
                () = ending.closed() => {}
                Some(Notice::ShardFailed(cause) | Notice::StageFailed(_, cause)) = worker.notices.recv() => {
                    drop(ending.send(Loss::fault(&cause)));
                }
            }
        };
        Box::pin(async move {
            on_own_thread("partita-rank", work)?;
            let handle = admission.local(loader.await.map_err(|_| Error::Stopped)??);
            let ended =
                ended.map(|loss| loss.unwrap_or_else(|_| Loss::fault(&"its thread has ended")));
            Ok(Joined {
                handle,
                ended: ended.boxed(),
            })
        })
    }
}
