//! A cluster simulated on one machine: the coordinator's own rank, and the others on loopback.

use std::sync::Arc;

use super::{
    Machine, Seating, Topology, folders,
    loopback::{Loopback, PATIENCE},
};
use crate::{
    Error, ExpertsOn, Result,
    coordinator::Seat,
    limits::MAX_RANKS,
    rank::{Hardware, cores},
};

pub(crate) enum Simulated {
    Equal(usize),
    Shares(Vec<f64>),
}

impl Topology for Simulated {
    fn seating(
        &self,
        Machine {
            device,
            threads,
            gpu_memory,
        }: Machine,
    ) -> Result<Seating> {
        let (ranks, shares) = match self {
            Self::Equal(ranks) => (*ranks, &[][..]),
            Self::Shares(shares) => (shares.len(), &shares[..]),
        };
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::Settings(format!(
                "a cluster has 1 to {MAX_RANKS} ranks, not {ranks}"
            )));
        }
        if let Some(share) = shares
            .iter()
            .find(|share| !(0.0..f64::INFINITY).contains(*share))
        {
            return Err(Error::Settings(format!(
                "a share is a number from 0 up, not {share}"
            )));
        }
        let threads = threads.unwrap_or_else(cores);
        if threads == 0 {
            return Err(Error::Settings("at least one thread is needed".into()));
        }
        let hardware = |rank: usize| Hardware {
            device,
            // The first ranks get the remainder, since the very first also runs the decoder.
            threads: (threads / ranks + usize::from(rank < threads % ranks)).max(1),
            spin: threads.max(ranks) <= cores(),
            memory: None,
            gpu_memory: gpu_memory.map(|bytes| bytes / ranks as u64),
            experts: ExpertsOn::Auto,
            cache: folders::cache(),
        };
        let seat = |rank: usize| Seat {
            name: rank.to_string(),
            share: Some(shares.get(rank).copied().unwrap_or(1.0)),
            memory: None,
            patience: PATIENCE,
            connector: (rank > 0).then(|| Arc::new(Loopback(hardware(rank))) as _),
        };
        Ok(Seating {
            home: hardware(0),
            seats: (0..ranks).map(seat).collect(),
            plans: None,
        })
    }
}
