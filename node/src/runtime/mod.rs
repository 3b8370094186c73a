//! Where the actors run, and where their arithmetic does.

mod executor;
mod spinner;
mod thread;
mod threads;

pub(crate) use executor::{Executor, Job};
pub(crate) use thread::{Task, on_own_thread};
pub(crate) use threads::Threads;
