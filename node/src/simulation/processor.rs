//! An executor whose jobs really run, but take a modelled time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use partita_engine::{Cost, Placer};
use tokio::{sync::Mutex, time::sleep};

use super::host::{GLANCE, Host};
use crate::{
    Error, Result,
    runtime::{AFTERMATH, Executor, Job, lock},
};

/// Reading the weights once takes as long as the arithmetic of this many rows.
const ROWS_PER_READ: u32 = 50;

/// What one row reads in a layer of the tiny model, which turns a machine's time into a [`Cost`].
const LAYER_BYTES: f64 = 50e3;

const ASIDE_TIME: Duration = Duration::from_millis(3);

#[derive(Clone)]
pub(super) struct Processor {
    host: Arc<Host>,
    compute_time: Duration,
    /// Fair, so jobs run in the order in which they came.
    turn: Arc<Mutex<()>>,
    progress: Arc<AtomicU64>,
}

impl Processor {
    pub(super) fn new(host: Arc<Host>, compute_time: Duration) -> Self {
        Self {
            host,
            compute_time,
            turn: Arc::default(),
            progress: Arc::default(),
        }
    }

    async fn work(self, rows: u32, job: Job) {
        let _turn = self.turn.lock().await;
        let mut left = self.compute_time * (ROWS_PER_READ + rows.saturating_sub(1)) / ROWS_PER_READ;
        left += std::mem::take(&mut lock(&self.host.condition).backlog);
        loop {
            let slice = left.clamp(Duration::from_millis(1), GLANCE);
            sleep(slice).await;
            let condition = lock(&self.host.condition);
            if condition.frozen || condition.hung {
                continue;
            }
            if condition.broken {
                return;
            }
            self.progress.fetch_add(1, Relaxed);
            left = left.saturating_sub(slice);
            if left.is_zero() {
                return job();
            }
        }
    }
}

impl Executor for Processor {
    /// As on a real device, a job goes on when nobody waits for it any more.
    fn run(&self, rows: usize, job: Job) -> BoxFuture<'static, ()> {
        tokio::spawn(self.clone().work(rows as u32, job))
            .map(drop)
            .boxed()
    }

    fn run_aside(&self, job: Job) -> BoxFuture<'static, ()> {
        let host = self.host.clone();
        Box::pin(async move {
            sleep(ASIDE_TIME).await;
            host.thawed().await;
            job();
        })
    }

    fn run_read(&self, job: Job) -> BoxFuture<'static, Result<()>> {
        if lock(&self.host.condition).fails_reads {
            return sleep(ASIDE_TIME)
                .map(|()| Err(Error::Internal("a simulated read has failed".into())))
                .boxed();
        }
        self.run_aside(job).map(Ok).boxed()
    }

    fn was_just_paused(&self) -> bool {
        let condition = lock(&self.host.condition);
        condition.frozen
            || condition
                .woke
                .is_some_and(|woke| turmoil::elapsed() < woke + AFTERMATH)
    }

    fn progress(&self, _: &Placer) -> u64 {
        self.progress.load(Relaxed)
    }

    fn modelled_cost(&self) -> Option<Cost> {
        let per_byte = self.compute_time.as_secs_f64().max(1e-3) / LAYER_BYTES;
        // A weight has four bytes, and takes two operations.
        let per_operation = 2.0 * per_byte / f64::from(ROWS_PER_READ);
        Some(Cost {
            fixed: 1e-4,
            per_byte,
            per_operation,
        })
    }
}
