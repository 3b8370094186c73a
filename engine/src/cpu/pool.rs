//! Threads that share the tasks of one short job after another.
//!
//! A kernel of a decode step can be shorter than a wake-up. So workers spin briefly before they
//! park, and the caller, which takes tasks too, waits only for workers that have joined the job.
#![allow(unsafe_code)]

use std::{
    any::Any,
    hint::spin_loop,
    io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicPtr, AtomicU64, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::sync::lock;

/// Longer than the gaps within a decode step, and far shorter than a person's pauses.
const SPIN: Duration = Duration::from_micros(400);

/// A longer wait may be for a thread that needs this very core.
const YIELD_AFTER: Duration = Duration::from_micros(20);

// The parts of `Shared::state`.
const JOINED: u64 = (1 << 24) - 1;
const OPEN: u64 = 1 << 24;
const CALLER_ASLEEP: u64 = 1 << 25;
const STOP: u64 = 1 << 26;
const NEXT_JOB: u64 = 1 << 27;

type Job<'a, L> = &'a (dyn Fn(&mut L) + Sync);

/// Threads that each own an `L`.
pub(super) struct Pool<L> {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Belongs to whichever thread calls.
    local: L,
}

struct Shared {
    /// The job's number, flags, and how many workers are in it.
    state: AtomicU64,
    /// Points to a [`Job`] while it is open or any worker is in it.
    job: AtomicPtr<()>,
    spin: bool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    all_left: Condvar,
}

impl<L: Send + 'static> Pool<L> {
    /// Starts a thread for each of `others`.
    pub(super) fn new(local: L, others: impl Iterator<Item = L>, spin: bool) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: AtomicPtr::default(),
            spin,
            panic: Mutex::new(None),
            all_left: Condvar::new(),
        });
        let mut pool = Self {
            shared,
            workers: Vec::new(),
            local,
        };
        for local in others {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name("partita-cpu".into());
            pool.workers
                .push(builder.spawn(move || shared.work(local))?);
        }
        Ok(pool)
    }

    pub(super) fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs every task on whichever thread is free. Results must not depend on which.
    pub(super) fn for_each<T: Send>(
        &mut self,
        mut tasks: impl Iterator<Item = T> + Send,
        run: impl Fn(T, &mut L) + Sync,
    ) {
        let first = [tasks.next(), tasks.next()];
        let alone = first[1].is_none();
        let tasks = Mutex::new(first.into_iter().flatten().chain(tasks.fuse()));
        let next = || lock(&tasks).next();
        let job = |local: &mut L| std::iter::from_fn(next).for_each(|task| run(task, local));
        if alone || self.workers.is_empty() {
            job(&mut self.local)
        } else {
            self.share(&job)
        }
    }

    /// Runs `job` here, and on every worker that comes before it ends here.
    fn share(&mut self, job: Job<'_, L>) {
        let shared = &*self.shared;
        shared
            .job
            .store((&raw const job).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(NEXT_JOB | OPEN, Release);
        self.workers
            .iter()
            .for_each(|worker| worker.thread().unpark());
        let outcome = catch_unwind(AssertUnwindSafe(|| job(&mut self.local)));
        shared.state.fetch_and(!OPEN, Relaxed);

        let all_left = || shared.state.load(Acquire) & JOINED == 0;
        if !shared.spin_until(all_left) {
            let asleep = lock(&shared.panic);
            shared.state.fetch_or(CALLER_ASLEEP, Relaxed);
            drop(shared.all_left.wait_while(asleep, |_| !all_left()));
            shared.state.fetch_and(!CALLER_ASLEEP, Relaxed);
        }
        let elsewhere = lock(&shared.panic).take();
        if let Some(panic) = outcome.err().or(elsewhere) {
            resume_unwind(panic);
        }
    }
}

impl<L> Drop for Pool<L> {
    fn drop(&mut self) {
        self.shared.state.fetch_or(STOP, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker hands its panics to the caller, so it has none left to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn work<L>(&self, mut local: L) {
        let mut seen = 0;
        loop {
            let news = || self.state.load(Relaxed) / STOP != seen;
            if !self.spin_until(news) {
                while !news() {
                    thread::park();
                }
            }
            let join = |state| (state & OPEN != 0).then_some(state + 1);
            let joined = self.state.fetch_update(Acquire, Relaxed, join);
            let (Ok(state) | Err(state)) = joined;
            if state & STOP != 0 {
                return;
            }
            seen = state / STOP;
            if joined.is_ok() {
                self.take_part(&mut local);
            }
        }
    }

    fn take_part<L>(&self, local: &mut L) {
        // SAFETY: this worker joined the job while it was open, and `share` keeps the job alive
        // until all who joined have left. The pool and its workers have the same `L`.
        let job = unsafe { *self.job.load(Relaxed).cast::<Job<'_, L>>() };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(local))) {
            *lock(&self.panic) = Some(panic);
        }
        if self.state.fetch_sub(1, Release) & (CALLER_ASLEEP | JOINED) == CALLER_ASLEEP | 1 {
            drop(lock(&self.panic));
            self.all_left.notify_one();
        }
    }

    /// Says whether `ready` came true within the time that this pool may spin.
    fn spin_until(&self, ready: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while self.spin && start.elapsed() < SPIN {
            for _ in 0..64 {
                if ready() {
                    return true;
                }
                spin_loop();
            }
            if start.elapsed() > YIELD_AFTER {
                thread::yield_now();
            }
        }
        ready()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn pools() -> [Pool<()>; 2] {
        [true, false].map(|spin| Pool::new((), [(); 2].into_iter(), spin).unwrap())
    }

    #[test]
    fn every_task_runs_once() {
        for mut pool in pools() {
            for tasks in (0..300).map(|round| round % 9) {
                let mut runs = vec![0; tasks];
                pool.for_each(runs.iter_mut(), |runs, ()| *runs += 1);
                assert_eq!(runs, vec![1; tasks]);
            }
        }
    }

    #[test]
    fn parked_workers_join_and_their_panics_reach_the_caller() {
        for mut pool in pools() {
            let (caller, all_three) = (thread::current().id(), Barrier::new(3));
            for workers_panic in [true, false] {
                thread::sleep(SPIN * 4);
                let task = |_, (): &mut ()| {
                    all_three.wait();
                    assert!(!workers_panic || thread::current().id() == caller);
                };
                let outcome = catch_unwind(AssertUnwindSafe(|| pool.for_each(0..3, task)));
                assert_eq!(outcome.is_err(), workers_panic);
            }
        }
    }
}
