//! Choosing a plan: which ranks run which layers, and who holds which heads and experts, by
//! predicted time and within memory.
//!
//! A [`Problem`] says what there is. The search proposes [`Layout`]s, which are a few numbers each,
//! and the forecast ranks them. The best that fits is worked out into a [`Plan`].

mod capacity;
mod failover;
mod fill;
mod forecast;
mod groups;
mod layout;
mod memory;
mod plan;
mod problem;
mod remembered;
mod routes;
mod search;
mod shares;
#[cfg(test)]
mod tests;

pub(crate) use capacity::{Capacity, Limits};
pub(crate) use forecast::QUOTED_PROMPT;
pub(crate) use layout::{Layout, Member};
pub(crate) use plan::{Plan, StagePlan};
pub(crate) use problem::{Candidate, HomeDevices, Pair, Preferences, Problem, Speed, pair};
pub(crate) use remembered::Remembered;
