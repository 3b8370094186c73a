//! The coordinator's end of a rank's link.

use std::{sync::Arc, time::Duration};

use partita_transport::{Keys, Link};
use tokio::{sync::SetOnce, time::timeout};

use super::{Admission, Loss};
use crate::{
    Error, Result,
    limits::{HEARTBEATS_PER_TIMEOUT, STALL_TIMEOUTS},
    mesh::Connection,
    protocol::{Purpose, RankInfo},
    runtime::Task,
};

pub(super) struct Remote {
    pub link: Link,
    pub job_keys: Option<Keys>,
    _carrying: Task,
}

impl Remote {
    /// Joins the rank to the mesh. When the link fails, `loss` is set; when `loss` is set, the link
    /// is closed.
    pub(super) async fn greet(
        admission: &Admission,
        link: Link,
        job_keys: Option<Keys>,
        loss: Arc<SetOnce<Loss>>,
    ) -> Result<(Self, RankInfo)> {
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&Purpose::Work(admission.hello()), &[]).await?;
        let greeting = timeout(admission.timeout * STALL_TIMEOUTS, reader.expect()).await;
        let occupied = |_| Error::Rank("its device has not finished an earlier computation".into());
        let info = greeting.map_err(occupied)??.0;

        let connection = Connection {
            link: link.clone(),
            writer,
            reader,
        };
        let mut carrying = Box::pin(
            admission
                .coordinator
                .mesh
                .connect(admission.address, connection),
        );
        let (watched, timeout) = (link.clone(), admission.timeout);
        let carrying = Task::spawn(async move {
            let found = tokio::select! {
                biased;
                cause = &mut carrying => Loss::of(&cause),
                cause = heartbeats_cease(&watched, timeout) => Loss::of(&cause),
                known = loss.wait() => known.clone(),
            };
            watched.close(&found.cause);
            let _ = loss.set(found);
        });
        Ok((
            Self {
                link,
                job_keys,
                _carrying: carrying,
            },
            info,
        ))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.link.close("the job is over");
    }
}

/// Waits until nothing but keep-alives has come from the rank for some timeouts. It counts looks
/// rather than time, so that a pause of the coordinator's own is not held against the rank.
async fn heartbeats_cease(link: &Link, timeout: Duration) -> Error {
    let (mut received, mut silent_looks) = (0, 0);
    while silent_looks < STALL_TIMEOUTS * HEARTBEATS_PER_TIMEOUT {
        tokio::time::sleep(timeout / HEARTBEATS_PER_TIMEOUT).await;
        let heard = std::mem::replace(&mut received, link.received()) != received;
        silent_looks = if heard { 0 } else { silent_looks + 1 };
    }
    let stall = timeout * STALL_TIMEOUTS;
    Error::Rank(format!(
        "its network lives, but its computation has hung for {stall:.1?}"
    ))
}
