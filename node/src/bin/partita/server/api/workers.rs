//! The threads that parse and tokenise requests, which would hold up the network's.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::server::error::{ApiError, Result};

/// A larger body can take seconds, so it waits in a line of its own.
const SMALL_BYTES: usize = 256 << 10;
const SMALL_AT_ONCE: usize = 2;
const LARGE_AT_ONCE: usize = 1;

/// Few run at once, since each may take hundreds of megabytes.
pub(super) struct Workers {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Workers {
    pub(super) fn new() -> Self {
        Self {
            small: Arc::new(Semaphore::new(SMALL_AT_ONCE)),
            large: Arc::new(Semaphore::new(LARGE_AT_ONCE)),
        }
    }

    /// Runs `work` on a body of so many `bytes`. A panic in it fails only its request.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let line = if bytes <= SMALL_BYTES {
            &self.small
        } else {
            &self.large
        };
        let turn = line.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            // The turn lasts as long as the work, even if the client has gone.
            let _turn = turn;
            work()
        });
        done.await.map_err(ApiError::internal)?
    }
}
