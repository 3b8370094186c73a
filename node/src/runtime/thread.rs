//! Threads and tasks of Partita's own.

use tokio::task::JoinHandle;

use crate::{Error, Result};

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    thread.map(drop).map_err(|cause| Error::Internal(format!("cannot start a thread: {cause}")))
}

/// Runs `main` on a new thread with a runtime of its own, so that no caller's runtime is blocked.
pub(crate) fn on_own_thread(
    name: &str,
    main: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().thread_name("partita-aside");
    spawn(name, move || match builder.build() {
        Ok(runtime) => {
            runtime.block_on(main);
            // A download or a hung device must not keep the thread.
            runtime.shutdown_background();
        }
        Err(cause) => tracing::error!("cannot start a runtime: {cause}"),
    })
}

/// A task that ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Task(JoinHandle<()>);

impl Task {
    pub(crate) fn spawn(body: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(body))
    }

    /// Ends the task, and waits until all that it owned is dropped.
    pub(crate) async fn stop(mut self) {
        self.0.abort();
        let _ = (&mut self.0).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
