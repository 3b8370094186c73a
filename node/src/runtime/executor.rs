//! The seam between the actors and blocking work, which a simulation replaces.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::{FutureExt, future::BoxFuture};
use partita_engine::{Cost, Placer};
use tokio::sync::oneshot;

use crate::{Error, Result};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// Runs blocking jobs for one device. A job may have run by the time that a method returns; it has
/// when the returned future is done.
pub(crate) trait Executor: Send + Sync {
    /// Arithmetic on `rows` rows, after all that was handed in before.
    fn run(&self, rows: usize, job: Job) -> BoxFuture<'static, ()>;

    /// Reading, hashing or packing weights, beside the arithmetic.
    fn run_aside(&self, job: Job) -> BoxFuture<'static, ()>;

    /// As [`Executor::run_aside`], for a job that reads weights. A simulation may fail it.
    fn run_read(&self, job: Job) -> BoxFuture<'static, Result<()>> {
        self.run_aside(job).map(Ok).boxed()
    }

    /// Whether this process has just stood still, which breaks links through no fault of a rank.
    fn was_just_paused(&self) -> bool;

    /// Says that a packet is likely to come before a sleeping thread could wake.
    fn expect_packet(&self) {}

    /// A number that grows while the arithmetic advances.
    fn progress(&self, devices: &Placer) -> u64 {
        devices.progress()
    }

    /// The device's cost where time is simulated, and so cannot be measured.
    fn modelled_cost(&self) -> Option<Cost> {
        None
    }
}

impl dyn Executor {
    /// [`Executor::run`], with a result.
    pub(crate) async fn compute<T: Send + 'static>(
        &self,
        rows: usize,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        with_result(job, |job| self.run(rows, job).map(Ok)).await
    }

    /// [`Executor::run_aside`], with a result.
    pub(crate) async fn aside<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        with_result(job, |job| self.run_aside(job).map(Ok)).await
    }

    /// [`Executor::run_read`], with a result.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        with_result(job, |job| self.run_read(job)).await
    }
}

async fn with_result<T: Send + 'static, Ran: Future<Output = Result<()>>>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
    run: impl FnOnce(Job) -> Ran,
) -> Result<T> {
    let (sender, result) = oneshot::channel();
    let span = tracing::Span::current();
    run(Box::new(move || {
        drop(sender.send(span.in_scope(|| catch_unwind(AssertUnwindSafe(job)))))
    }))
    .await?;
    let result = result.await.map_err(|_| Error::Stopped)?;
    result.unwrap_or_else(|_| Err(Error::Internal("a computation panicked".into())))
}
