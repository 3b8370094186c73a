//! The real executor. Small jobs run on the actors' own thread, since waking another would cost as
//! much as the job; long ones go to a compute thread, so that packets keep flowing.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture};

use super::{Executor, Job, pauses::PauseWatch, spinner::Spinner, thread::spawn};
use crate::{Result, limits::SMALL_ROWS};

/// The longest that a job may keep the thread from its packets: far below any rank's timeout.
const INLINE_LIMIT: Duration = Duration::from_millis(40);

/// After a longer pause a device may be measuring itself, and so be slow to take a job.
const PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Threads {
    /// `None` where there are no packets to keep flowing.
    compute_thread: Option<mpsc::Sender<Job>>,
    load: Arc<Load>,
    spinner: Option<Spinner>,
    pauses: Option<PauseWatch>,
    runtime: tokio::runtime::Handle,
}

struct Load {
    queued: AtomicUsize,
    /// The longest recent small job, in nanoseconds. It starts high: a GPU's first calls compile.
    slowest: AtomicU64,
    last_job: Mutex<Instant>,
}

impl Threads {
    /// For the current runtime. `spin` must be false when threads outnumber cores.
    pub(crate) fn start(networked: bool, spin: bool) -> Result<Arc<dyn Executor>> {
        let compute_thread = networked.then(|| {
            let (sender, jobs) = mpsc::channel::<Job>();
            spawn("partita-compute", move || {
                jobs.into_iter().for_each(|job| job())
            })
            .map(|()| sender)
        });
        let slowest = AtomicU64::new(10 * INLINE_LIMIT.as_nanos() as u64);
        Ok(Arc::new(Self {
            compute_thread: compute_thread.transpose()?,
            load: Arc::new(Load {
                queued: AtomicUsize::new(0),
                slowest,
                last_job: Instant::now().into(),
            }),
            spinner: spin.then(Spinner::start),
            pauses: networked.then(PauseWatch::start),
            runtime: tokio::runtime::Handle::current(),
        }))
    }
}

impl Load {
    fn allows_inline(&self) -> bool {
        let slowest = Duration::from_nanos(self.slowest.load(Relaxed));
        let warm = self
            .last_job
            .lock()
            .is_ok_and(|last| last.elapsed() < PAUSE);
        self.queued.load(Relaxed) == 0 && slowest < INLINE_LIMIT && warm
    }

    fn run(&self, small: bool, job: Job) {
        let start = Instant::now();
        self.last_job
            .lock()
            .iter_mut()
            .for_each(|last| **last = start);
        job();
        if small {
            let fading = self.slowest.load(Relaxed) / 8 * 7;
            self.slowest
                .store(fading.max(start.elapsed().as_nanos() as u64), Relaxed);
        }
    }
}

impl Executor for Threads {
    fn run(&self, rows: usize, job: Job) -> BoxFuture<'static, ()> {
        let small = rows <= SMALL_ROWS;
        match &self.compute_thread {
            Some(thread) if !(small && self.load.allows_inline()) => {
                let load = self.load.clone();
                load.queued.fetch_add(1, Relaxed);
                // A job that is dropped unrun reports that itself.
                let _ = thread.send(Box::new(move || {
                    load.run(small, job);
                    load.queued.fetch_sub(1, Relaxed);
                }));
            }
            _ => self.load.run(small, job),
        }
        std::future::ready(()).boxed()
    }

    fn run_aside(&self, job: Job) -> BoxFuture<'static, ()> {
        // Started from the rank's own thread, a new thread inherits that one's NUMA node.
        let start = async { tokio::task::spawn_blocking(job).await };
        self.runtime.spawn(start).map(drop).boxed()
    }

    fn was_just_paused(&self) -> bool {
        self.pauses
            .as_ref()
            .is_some_and(PauseWatch::was_just_paused)
    }

    fn expect_packet(&self) {
        if let Some(spinner) = self.spinner.as_ref().filter(|_| self.load.allows_inline()) {
            spinner.stay_awake();
        }
    }
}
