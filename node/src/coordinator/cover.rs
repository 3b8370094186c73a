//! Standing in for a lost rank. Only the routed pieces are read, a few at a time, and then dropped:
//! slow, but it starts at once and needs no memory to speak of.

use std::sync::Arc;

use partita_engine::{Part, Partial, Piece, Routes, Rows, ShardOperation, ShardWeights};

use super::Setup;
use crate::{
    Error, Result,
    protocol::{Answer, Work},
};

/// Weights in memory at once, unless one piece is larger.
const BATCH_BYTES: usize = 32 << 20;

/// What the holder of `parts` would have answered to `work`.
pub(super) async fn from_checkpoint(
    setup: &Arc<Setup>,
    stage: usize,
    parts: Vec<Part>,
    work: Work,
) -> Result<Answer> {
    setup.monitor.update(|status| status.covered_exchanges += 1);
    let shared = setup.clone();
    let cover = move || match work {
        Work::Partial { rows, routes, .. } => {
            partial(&shared, stage, parts, &rows, &routes).map(Answer::Partial)
        }
        Work::Logits { rows, .. } => logits(&shared, stage, &parts[0], &rows).map(Answer::Logits),
    };
    setup.home.executor.aside(cover).await
}

fn partial(
    setup: &Setup,
    stage: usize,
    parts: Vec<Part>,
    rows: &Rows,
    routes: &Routes,
) -> Result<Partial> {
    let layer = setup.workload.layer(stage)?;
    let pieces = |part| {
        if let Part::Pieces(pieces) = part {
            pieces
        } else {
            Vec::new()
        }
    };
    let routed = |piece: &Piece| {
        routes
            .all()
            .iter()
            .any(|route| route.expert as usize == piece.expert)
    };
    let pieces: Vec<_> = parts.into_iter().flat_map(pieces).filter(routed).collect();
    let largest = pieces
        .iter()
        .map(|piece| layer.bytes(piece))
        .max()
        .unwrap_or(0);
    let compute = |pieces| {
        ShardOperation::load(setup.home.placer.cpu(), layer, pieces)?.partial(rows, routes)
    };
    let mut batches = pieces.chunks((BATCH_BYTES / largest.max(1)).max(1));
    let first = compute(batches.next().unwrap_or_default())?;
    Ok(batches.try_fold(first, |sum, batch| sum.merge(&compute(batch)?))?)
}

fn logits(setup: &Setup, stage: usize, part: &Part, rows: &Rows) -> Result<Rows> {
    let ShardWeights::Head(head) = setup.workload.weights(stage, part)? else {
        return Err(Error::Internal("logits were asked of a layer".into()));
    };
    let (mut logits, mut first) = (Rows::zeros(rows.count(), head.rows()), 0);
    for band in head.bands(BATCH_BYTES) {
        place(
            &mut logits,
            first,
            &setup.home.placer.cpu().load_head(&band)?.logits(rows)?,
        );
        first += band.rows();
    }
    Ok(logits)
}

/// Copies the logits of a run of tokens, which starts at `first`, into each row of `all`.
pub(super) fn place(all: &mut Rows, first: usize, part: &Rows) {
    let width = all.width();
    for (all, part) in all.values_mut().chunks_mut(width).zip(part.iter()) {
        all[first..][..part.len()].copy_from_slice(part);
    }
}
