//! Whole-system tests: real actors and real QUIC, through the public library.

mod grouped;
mod library;
mod placement;
mod published;
mod reference;
mod sparse;
mod speculation;
mod splits;
mod tiny;
