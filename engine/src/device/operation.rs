//! Grouped operations on one device, ready to apply.

use super::handle::{Device, DeviceShard};
use crate::{
    error::Result,
    grouped::{ExpertLayer, Partial, Piece, Routes, Rows, bundle, reduce},
};

/// A whole layer of experts, resident on a device.
///
/// ```
/// use partita_engine::*;
///
/// let matrix = |values: &[f32]| Matrix::from_values(Format::F32, 2, 2, values);
/// let expert = Expert {
///     gate: None,
///     up: matrix(&[1.0, 0.0, 0.0, -1.0])?.into(),
///     down: Linear { weight: matrix(&[1.0, 1.0, 2.0, 2.0])?, bias: Some(vec![0.5, 0.5]) },
/// };
/// let layer = ExpertLayer::new(Activation::Relu2, vec![expert])?;
/// let device = Device::cpu(CpuOptions::default())?;
/// let (rows, routes) = (Rows::new(2, vec![3.0, 4.0])?, Routes::dense(1));
///
/// let whole = WholeOperation::load(&device, &layer)?.apply(&rows, &routes)?;
/// assert_eq!(whole.values(), [9.5, 18.5]);
///
/// // The same from two shards of one column each.
/// let left = ShardOperation::load(&device, &layer, &[Piece::new(0, 0..1)])?;
/// let right = ShardOperation::load(&device, &layer, &[Piece::new(0, 1..2)])?;
/// let partials = [left.partial(&rows, &routes)?, right.partial(&rows, &routes)?];
/// assert_eq!(reduce(partials, layer.post_reduce(&routes)?)?, whole);
/// # Ok::<(), Error>(())
/// ```
pub struct WholeOperation {
    layer: ExpertLayer,
    shard: DeviceShard,
}

impl WholeOperation {
    /// Moves all of `layer` to `device`.
    pub fn load(device: &Device, layer: &ExpertLayer) -> Result<Self> {
        let shard = device.load_shard(&layer.shard(&layer.pieces())?)?;
        Ok(Self {
            layer: layer.clone(),
            shard,
        })
    }

    /// The layer's output for each row.
    pub fn apply(&self, rows: &Rows, routes: &Routes) -> Result<Rows> {
        reduce(
            [self.shard.partial(rows, routes)?],
            self.layer.post_reduce(routes)?,
        )
    }
}

/// Some pieces of a layer of experts, resident on a device. See [`WholeOperation`] for an example.
pub struct ShardOperation {
    first: DeviceShard,
    /// Further shards, needed when an expert has several pieces.
    rest: Vec<DeviceShard>,
}

impl ShardOperation {
    /// Moves `pieces` of `layer`, and nothing else of it, to `device`.
    pub fn load(device: &Device, layer: &ExpertLayer, pieces: &[Piece]) -> Result<Self> {
        let load = |pieces: Vec<Piece>| device.load_shard(&layer.shard(&pieces)?);
        let mut bundles = bundle(pieces).into_iter();
        let first = load(bundles.next().unwrap_or_default())?;
        Ok(Self {
            first,
            rest: bundles.map(load).collect::<Result<_>>()?,
        })
    }

    /// What the pieces contribute to each row.
    pub fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Partial> {
        let first = self.first.partial(rows, routes)?;
        self.rest
            .iter()
            .try_fold(first, |sum, shard| sum.merge(&shard.partial(rows, routes)?))
    }
}
