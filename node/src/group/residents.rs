//! Keeps the experts that the running job uses most on the coordinator's GPU.
//!
//! A layer moves as in any rebalancing: it is loaded again beside the one in use, which a new table
//! then replaces. Other ranks' experts stay, since they would have to cross the network again.

use std::{sync::Arc, time::Duration};

use partita_engine::{ExpertStatistics, Offload};
use tokio::time::Instant;

use super::{ExpertUsage, Membership, Table, publisher::Publisher, table::Holding};
use crate::Result;

/// How often the routes are looked at, and the fewest rows that are judged at a time.
pub(super) const INTERVAL: Duration = Duration::from_secs(1);
const LEAST_ROWS: u64 = 256;

/// Rows after which a job's earlier routes fade.
const MEMORY: u64 = 4096;

/// Loading takes threads from the job, so after a move nothing moves for so many times as long.
const REST: u32 = 2;

#[derive(Default)]
pub(super) struct Residents {
    /// The routes of this job, without the latest.
    earlier: ExpertStatistics,
    resting_until: Option<Instant>,
}

/// A holding that is to have other experts on the GPU.
struct Move {
    unit: usize,
    /// Its place among the unit's holdings.
    index: usize,
    offload: Offload,
    /// What it takes of the GPU.
    before: u64,
    after: u64,
}

impl Residents {
    /// Moves experts if the latest routes call for it. A change of ranks cuts that short.
    pub(super) async fn follow(
        &mut self,
        usage: &ExpertUsage,
        membership: &Membership,
        table: &mut Table,
        publisher: &Publisher,
    ) -> Result<()> {
        let began = Instant::now();
        if self.resting_until > Some(began) {
            return Ok(());
        }
        let Some(recent) = usage.take_recent(membership.home(), LEAST_ROWS) else {
            return Ok(());
        };
        let earlier = self.earlier.clone();
        self.earlier.merge_within(&recent, MEMORY);
        let moves = moves(membership, table, [earlier, recent]).await?;
        if moves.is_empty() {
            return Ok(());
        }
        let (count, mut free) = (moves.len(), 0);
        for step in moves {
            // Where the GPU cannot hold the old and the new at once, the layer passes through RAM.
            if step.after > free {
                let experts = membership.home().workload.layer(step.unit)?.experts().len();
                step.reload(Offload::of(0..experts), membership, table, publisher)
                    .await?;
            }
            if membership.has_changed() {
                return Ok(());
            }
            step.reload(step.offload.clone(), membership, table, publisher)
                .await?;
            free = (free + step.before).saturating_sub(step.after);
        }
        let took = began.elapsed();
        tracing::info!("the most used experts of {count} layers moved to the GPU in {took:.1?}");
        self.resting_until = Some(Instant::now() + REST * took);
        Ok(())
    }
}

/// What the `earlier` and the `recent` routes call for. Those that free the most memory come first.
async fn moves(
    membership: &Membership,
    table: &Table,
    [earlier, recent]: [ExpertStatistics; 2],
) -> Result<Vec<Move>> {
    let home = membership.home();
    let (workload, address) = (home.workload.clone(), home.address());
    let with_decoder = table.stages.iter().any(|it| it.plan.is_on_gpu_of(address));
    let (mut places, mut parts, mut held) = (Vec::new(), Vec::new(), Vec::new());
    // The output head is read by every token, and stays where it is.
    for (unit, holdings) in table.units.iter().enumerate().take(workload.layers().len()) {
        if let Some(index) = holdings.iter().position(|it| it.rank() == address) {
            places.push(index);
            parts.push((unit, holdings[index].part.clone()));
            held.push(holdings[index].offload.clone());
        }
    }
    let plan = move || {
        let parts: Vec<_> = parts.iter().map(|(unit, part)| (*unit, part)).collect();
        let chosen = Offload::revise(&workload, &parts, &held, [&earlier, &recent], with_decoder)?;
        let mut moves = Vec::new();
        for (at, offload) in chosen.into_iter().flatten().enumerate() {
            let (unit, part) = parts[at];
            if offload != held[at] {
                moves.push(Move {
                    unit,
                    index: places[at],
                    before: held[at].gpu_bytes(&workload, unit, part)?,
                    after: offload.gpu_bytes(&workload, unit, part)?,
                    offload,
                });
            }
        }
        moves.sort_by_key(|it| it.after as i64 - it.before as i64);
        Ok(moves)
    };
    home.executor().aside(plan).await
}

impl Move {
    /// Loads the holding anew, and waits until the old one is freed.
    async fn reload(
        &self,
        offload: Offload,
        membership: &Membership,
        table: &mut Table,
        publisher: &Publisher,
    ) -> Result<()> {
        let (home, held) = (membership.home(), &mut table.units[self.unit][self.index]);
        if held.offload == offload {
            return Ok(());
        }
        let weights = home.workload.weights(self.unit, &held.part)?;
        let Some(shard) = (held.shard.rank)
            .load(weights, None, offload.clone(), home.executor())
            .await?
        else {
            return Ok(());
        };
        let (part, released) = (held.part.clone(), held.shard.released());
        *held = Arc::new(Holding {
            part,
            offload,
            shard,
        });
        table.version += 1;
        publisher.publish(membership, table, membership.health());
        tokio::select! {
            biased;
            () = membership.changed() => {}
            () = released => {}
        }
        Ok(())
    }
}
