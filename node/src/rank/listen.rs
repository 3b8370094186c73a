//! A rank's front door: one coordinator at a time, and only one with the keys.

use std::sync::Arc;

use partita_transport::{Endpoint, Incoming};
use tokio::{sync::Semaphore, task::JoinSet};

use super::{Rank, session};

/// Handshakes in progress at once. Further knocks are refused, and cost nothing.
const MAX_VISITORS: usize = 64;

/// Gives each coordinator its rank.
pub(crate) trait Host: Clone + Send + 'static {
    fn arrive(&self) -> Rank;

    fn leave(&self) {}
}

impl Host for Rank {
    fn arrive(&self) -> Rank {
        self.clone()
    }
}

/// Serves each coordinator that comes, until the endpoint is closed.
pub(crate) async fn serve(endpoint: &Endpoint, host: &impl Host) {
    let seat = Arc::new(Semaphore::new(1));
    let mut visitors = JoinSet::new();
    while let Some(incoming) = endpoint.accept().await {
        while visitors.try_join_next().is_some() {}
        if visitors.len() < MAX_VISITORS {
            visitors.spawn(visit(incoming, host.clone(), seat.clone()));
        }
    }
}

async fn visit(incoming: Incoming, host: impl Host, seat: Arc<Semaphore>) {
    let peer = incoming.peer();
    let link = match incoming.establish().await {
        Ok(link) => link,
        Err(cause) => return tracing::warn!("refused {peer}: {cause}"),
    };
    let Ok(_seated) = seat.try_acquire() else {
        return link.close("it is busy with another coordinator");
    };
    tracing::info!("serving the coordinator at {peer}");
    let rank = host.arrive();
    let cause = session::run(&link, rank).await.to_string();
    link.close(&cause);
    tracing::info!("done with the coordinator at {peer}: {cause}");
    host.leave();
}
