//! The coordinator's end of a rank's link.

use std::{convert::Infallible, sync::Arc, time::Duration};

use partita_transport::{Keys, Link};
use tokio::time::timeout;

use super::{Admission, Fate, Loss};
use crate::{
    Error, Result,
    limits::{HEARTBEATS_PER_TIMEOUT, STALL_TIMEOUTS},
    mesh::Connection,
    protocol::{Leaving, Purpose, RankInfo},
    runtime::Task,
};

pub(super) struct Remote {
    pub link: Link,
    pub job_keys: Option<Keys>,
    _carrying: Task,
}

impl Remote {
    /// Joins the rank to the mesh. When the link fails, the rank is lost; when it is lost, the
    /// link is closed.
    pub(super) async fn greet(
        admission: &Admission,
        link: Link,
        job_keys: Option<Keys>,
        fate: Arc<Fate>,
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
                known = fate.loss.wait() => known.clone(),
                never = heed_leaving(&watched, &fate) => match never {},
            };
            watched.close(&found.cause);
            let _ = fate.loss.set(found);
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

/// Takes note if the rank says that it wants to go. The end of its link is noticed elsewhere.
async fn heed_leaving(link: &Link, fate: &Fate) -> Infallible {
    if let Ok((_writer, mut reader)) = link.accept().await
        && let Ok(Leaving) = reader.expect_greeting().await
    {
        let _ = fate.leaving.set(());
    }
    std::future::pending().await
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
