//! Cutting work into tasks, and what each thread needs to run them.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    matmul::SlabInput,
    pool::Pool,
    simd::{Isa, Line},
};

/// Rows in one task of the cheap operations, such as norms: enough to repay waking a thread.
const ROWS_PER_TASK: usize = 8;

/// The threads of one device.
pub(super) type Team = Pool<Worker>;

/// What one thread computes with. Its buffers keep their size from task to task.
pub(super) struct Worker {
    pub core: Core,
    pub input: SlabInput,
    pub lines: Vec<Line>,
}

/// A thread's instructions, and its count of the work done with them.
pub(super) struct Core {
    pub isa: Isa,
    pub progress: Arc<Progress>,
}

impl Worker {
    pub(super) fn new(isa: Isa, progress: Arc<Progress>) -> Self {
        Self {
            core: Core { isa, progress },
            input: SlabInput::default(),
            lines: Vec::new(),
        }
    }
}

/// A count that one thread raises, in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Progress(AtomicU64);

impl Progress {
    pub(super) fn tick(&self) {
        self.0.store(self.count() + 1, Relaxed);
    }

    pub(super) fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Team {
    /// Runs `run` on each row of `values` and its index.
    pub(super) fn for_each_row<T: Send>(
        &mut self,
        values: &mut [T],
        width: usize,
        run: impl Fn(usize, &mut [T], &mut Worker) + Sync,
    ) {
        self.for_each(
            values.chunks_mut(ROWS_PER_TASK * width).enumerate(),
            |(task, rows), worker| {
                for (row, values) in (task * ROWS_PER_TASK..).zip(rows.chunks_mut(width)) {
                    run(row, values, worker);
                }
                worker.core.progress.tick();
            },
        );
    }

    /// Cuts jobs of the given lengths into ranges, each with its job's index. The first ranges are
    /// long, so that memory is read in order, and the last short, so that threads end together.
    pub(super) fn cut<I>(&self, lengths: I) -> impl Iterator<Item = (usize, Range<usize>)> + use<I>
    where
        I: Iterator<Item = usize> + Clone,
    {
        let shares = 2 * self.threads() - 1;
        let mut left: usize = lengths.clone().sum();
        let mut jobs = lengths.map(|length| 0..length).enumerate();
        let mut current = (0, 0..0);
        std::iter::from_fn(move || {
            while current.1.is_empty() {
                current = jobs.next()?;
            }
            let (job, rest) = &mut current;
            // One row takes strips two or four at a time.
            let length = left.div_ceil(shares);
            let length = length.next_multiple_of(if length > 2 { 4 } else { 2 });
            let range = rest.start..rest.end.min(rest.start + length);
            (rest.start, left) = (range.end, left - range.len());
            Some((*job, range))
        })
    }
}

/// Cuts `range` into nearly equal parts of at most `most`.
pub(super) fn even_parts(
    range: Range<usize>,
    most: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = range
        .len()
        .div_ceil(range.len().div_ceil(most).max(1))
        .max(1);
    range
        .clone()
        .step_by(size)
        .map(move |start| start..range.end.min(start + size))
}

/// The first `length` values of a buffer that only ever grows. They hold whatever was left there.
pub(super) fn reuse<T: Clone + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, T::default());
    }
    &mut buffer[..length]
}

/// Splits off the first `length` of `values`.
pub(super) fn take<'a, T>(values: &mut &'a mut [T], length: usize) -> &'a mut [T] {
    values
        .split_off_mut(..length)
        .expect("tasks take no more than was set aside for them")
}
