//! Clusters of real processes, on a tiny model.
#![cfg(all(unix, feature = "cli"))]

mod cache;
mod checkpoints;
mod commands;
mod files;
mod joining;
mod listening;
mod peers;
mod reloading;
mod services;
mod stages;
mod support;
mod survival;
