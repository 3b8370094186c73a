//! The actors under faults: scripted on real threads, and on a simulated network and clock.

mod noticing;
mod recovering;
mod scripted;
mod seeds;
mod stages;
mod starting;
mod support;
