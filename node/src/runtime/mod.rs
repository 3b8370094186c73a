//! Where the actors run, and where their arithmetic does.

mod executor;
mod pauses;
mod spinner;
mod thread;
mod threads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use executor::{Executor, Job};
#[cfg(feature = "simulation")]
pub(crate) use pauses::AFTERMATH;
pub(crate) use thread::{OwnedActor, Task, on_own_thread};
pub(crate) use threads::Threads;

/// Locks state that a panic elsewhere cannot have left unusable.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
