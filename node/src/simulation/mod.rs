//! The real coordinator, ranks and QUIC on a simulated network and clock.
//!
//! A run takes one thread, opens no socket and waits for nothing, so minutes of faults pass in a
//! moment. Everything in it follows from one seed, and so can be replayed.
//!
//! [`Scenario::check`] draws faults and requests from the seed, and compares each answer with that
//! of one rank:
//!
//! ```
//! let report = partita::simulation::Scenario::from_seed(7).check()?;
//! assert!(report.status.failovers >= 1);
//! # Ok::<(), partita::simulation::Failure>(())
//! ```
//!
//! [`Scenario::run`] plays a script of your own against a [`Cluster`], and a [`ModelledCluster`] tells
//! the speed of machines that one does not have.

mod check;
mod cluster;
mod disk;
mod host;
mod modelled;
mod processor;
mod scenario;
mod schedule;
mod socket;
mod wire;
mod world;

pub use check::Report;
pub use cluster::{Cluster, Fault};
pub use modelled::{ModelledCluster, ModelledRun};
pub use scenario::{Failure, Machine, Network, Scenario};
