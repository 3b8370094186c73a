//! The actors under faults: scripted on real threads, and drawn from seeds on a simulated clock.

mod scripted;
