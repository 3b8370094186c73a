//! Standing in for a lost shard. Only the routed slices are read, a few at a time, and then dropped:
//! slow, but it starts at once and needs no memory to speak of.

use std::sync::Arc;

use partita_engine::{
    Device, Part, Partial, Piece, Routes, Rows, ShardOperation, ShardWeights, Workload,
};

use crate::{Result, monitor::Monitor, protocol::malformed};

/// Weights in memory at once, unless one slice is larger.
const BATCH_BYTES: usize = 32 << 20;

/// A `part` of a `unit` that is computed from the checkpoint.
pub(crate) struct Fallback {
    pub workload: Arc<Workload>,
    pub unit: usize,
    pub part: Part,
    pub cpu: Device,
    pub monitor: Arc<Monitor>,
}

impl Fallback {
    pub(super) fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Partial> {
        let Part::Pieces(slices) = &self.part else {
            return Err(malformed("it asks the output head for a partial"));
        };
        self.monitor.count_covered_exchange();
        let layer = self.workload.layer(self.unit)?;
        let is_routed = |slice: &&Piece| {
            routes
                .all()
                .iter()
                .any(|route| route.expert as usize == slice.expert)
        };
        let slices: Vec<_> = slices.iter().filter(is_routed).cloned().collect();
        let largest = slices
            .iter()
            .map(|slice| layer.bytes(slice))
            .max()
            .unwrap_or(0);
        let mut sum = Partial::zeros(rows.count(), layer.hidden());
        for batch in slices.chunks((BATCH_BYTES / largest.max(1)).max(1)) {
            sum =
                sum.merge(&ShardOperation::load(&self.cpu, layer, batch)?.partial(rows, routes)?)?;
        }
        Ok(sum)
    }

    pub(super) fn logits(&self, rows: &Rows) -> Result<Rows> {
        let ShardWeights::Head(head) = self.workload.weights(self.unit, &self.part)? else {
            return Err(malformed("it asks experts for logits"));
        };
        self.monitor.count_covered_exchange();
        let bands = head
            .bands(BATCH_BYTES)
            .map(|band| self.cpu.load_head(&band)?.logits(rows));
        side_by_side(bands.collect::<Result<_, _>>()?)
    }
}

/// Joins the logits of consecutive runs of tokens, of which there is at least one.
pub(crate) fn side_by_side(mut parts: Vec<Rows>) -> Result<Rows> {
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    let count = parts[0].count();
    let width = parts.iter().map(Rows::width).sum::<usize>();
    let mut values = Vec::with_capacity(count * width);
    for row in 0..count {
        parts.iter().for_each(|part| {
            values.extend_from_slice(&part.values()[row * part.width()..][..part.width()])
        });
    }
    Ok(Rows::new(width, values)?)
}
