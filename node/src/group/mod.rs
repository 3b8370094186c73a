//! Ranks working together: who is present, who holds what, and how their partials become rows.
//!
//! A *slot* follows one rank as it comes and goes, and the [`Membership`] sums up all slots. The
//! [`Rebalancer`] moves weights until they match the plan for those present, and publishes each
//! state on the way as a [`Table`]. Steps use the [`Exchanger`] and [`AllReduce`].

mod all_reduce;
mod changes;
mod exchange;
mod home;
mod membership;
mod mover;
mod offload;
mod planning;
mod publisher;
mod rebalancer;
mod reporter;
mod residents;
mod slot;
mod slot_actor;
mod survey;
mod table;

pub(crate) use all_reduce::AllReduce;
pub(crate) use changes::Change;
pub(crate) use exchange::{Exchanger, HeadPart, WorkLog};
pub(crate) use home::Home;
pub(crate) use membership::Membership;
pub(crate) use offload::ExpertUsage;
pub(crate) use planning::Planning;
pub(crate) use publisher::Tables;
pub(crate) use rebalancer::{Rebalancer, Waiting};
pub(crate) use slot::{Described, Slot, SlotKind};
pub(crate) use survey::Survey;
pub(crate) use table::{Routing, StateKey, Table};
