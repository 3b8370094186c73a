//! Clusters on one machine that no file describes.

use std::sync::Arc;

use super::{Cluster, Machine, RankSpec, Ranks, Topology, folders, loopback::Loopback};
use crate::{
    Error, ExpertsOn, Result, Split,
    group::{Slot, SlotKind},
    limits::{MAX_RANKS, MAX_TIMEOUT},
    rank::{Hardware, cores},
};

/// One rank, or one for each GPU.
pub(crate) struct ThisMachine;

impl Topology for ThisMachine {
    fn ranks(&self, machine: Machine) -> Result<Ranks> {
        let mut ranks = Cluster::new([RankSpec::inside("0")]).ranks(machine)?;
        (ranks.slots.iter_mut()).for_each(|slot| slot.kind = SlotKind::Fixed);
        Ok(Ranks {
            plans: None,
            ..ranks
        })
    }
}

/// The coordinator's own rank, and others behind real QUIC on loopback.
pub(crate) enum Simulated {
    Equal(usize),
    Shares(Vec<f64>),
}

impl Topology for Simulated {
    fn ranks(
        &self,
        Machine {
            device,
            threads,
            gpu_memory,
        }: Machine,
    ) -> Result<Ranks> {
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
            numa: None,
            neighbour: rank,
            cache: folders::cache(),
        };
        let slot = |rank: usize| Slot {
            name: rank.to_string(),
            share: Some(shares.get(rank).copied().unwrap_or(1.0)),
            memory: None,
            // A thread of this process falls silent only when the whole process is stopped or starved.
            timeout: MAX_TIMEOUT,
            speed: None,
            connector: (rank > 0).then(|| Arc::new(Loopback(hardware(rank))) as _),
            kind: SlotKind::Fixed,
        };
        Ok(Ranks {
            home: hardware(0),
            slots: (0..ranks).map(slot).collect(),
            described: Vec::new(),
            split: Split::Experts,
            stages: None,
            reception: Default::default(),
            plans: None,
        })
    }
}
