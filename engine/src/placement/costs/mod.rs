//! What each family of operations costs on a device, and how that is found out.

mod family;
mod profile;
mod samples;
mod timing;

pub(super) use family::FamilyDemand;
pub use profile::{Measurement, Profile, ProfileStore};
pub(super) use timing::Bench;
