//! Clusters of real processes, on a tiny model.
#![cfg(all(unix, feature = "cli"))]

mod cache;
mod commands;
mod files;
mod listening;
mod peers;
mod services;
mod stages;
mod support;
mod survival;
