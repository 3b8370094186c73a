//! Rearranging weights from the CPU's strips into a bank's bands, on the GPU.
//!
//! Both layouts only move the bits of a *tile*, 32 rows by one block. So no format needs code here:
//! packing a few test patterns both ways shows where each bit goes.

use std::collections::{BTreeMap, HashMap};

use bytemuck::{Pod, Zeroable};

use super::bank::{BAND, arrange, band_bytes};
use crate::{
    device::Packer,
    error::Result,
    gpu::{
        kernels::{CHUNK, Kernel, Layout, THREADS},
        runtime::{Buffer, Context, Work},
    },
    weights::{Format, Matrix, Shape},
};

/// Jobs in one dispatch.
pub(super) const MAX_JOBS: usize = 64;

/// The longest side of a grid.
const MAX_GROUPS: usize = u16::MAX as usize;

const WORD: usize = size_of::<u32>();

/// `Job` in `unstrip.wgsl`: some whole strips of one matrix.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Job {
    format: u32,
    from: u32,
    to: u32,
    tiles: u32,
    blocks: u32,
    band: u32,
}

impl Job {
    /// For `strips` strips of a matrix, which lie at the byte `from` and go to the byte `to`.
    pub(super) fn new(shape: Shape, strips: usize, from: usize, to: usize) -> Self {
        let Layout { id, values, .. } = Layout::of(shape.format);
        let blocks = shape.columns.div_ceil(values);
        let [from, to, band] = [from, to, band_bytes(shape)].map(|bytes| (bytes / WORD) as u32);
        Self {
            format: id,
            from,
            to,
            band,
            tiles: (strips * blocks) as u32,
            blocks: blocks as u32,
        }
    }
}

/// How each word of a format's tile in a bank is put together from the words of a strip.
pub(super) struct Moves {
    layout: Layout,
    /// `moves` in `unstrip.wgsl`.
    table: Buffer,
}

impl Moves {
    /// Derives them when the device first meets `format`.
    pub(super) fn of(work: &mut Work, format: Format, packer: Packer) -> Result<Self> {
        let known = &mut work.recorder.streamer.moves;
        if let Some(table) = known.get(&format).cloned() {
            return Ok(Self {
                layout: Layout::of(format),
                table,
            });
        }
        let moves = Self::derive(work.gpu, format, packer)?;
        known.insert(format, moves.table.clone());
        Ok(moves)
    }

    fn derive(gpu: &Context, format: Format, packer: Packer) -> Result<Self> {
        let layout = Layout::of(format);
        let row = format.bytes(layout.values);
        let in_strip = origins(CHUNK * row, |tile| {
            let mut strip = vec![0u32; tile.len() / WORD];
            packer(&tile, row, bytemuck::cast_slice_mut(&mut strip));
            Ok(bytemuck::cast_slice(&strip).to_vec())
        })?;
        let in_bank = origins(CHUNK * row, |tile| {
            let mut bands = Vec::new();
            arrange(
                &Matrix::from_bytes(format, CHUNK, layout.values, tile)?,
                &mut bands,
            )?;
            // A band's padding comes from nowhere.
            let bands = bands.chunks(bands.len() * BAND / CHUNK);
            Ok(bands
                .flat_map(|band| &band[..BAND * row])
                .copied()
                .collect())
        })?;
        let places: HashMap<_, _> = in_strip.into_iter().zip(0u32..).collect();

        let words = in_bank.len() / 32;
        let (mut starts, mut terms) = (Vec::new(), Vec::new());
        for word in in_bank.chunks(32) {
            starts.push((words + 1 + terms.len()) as u32);
            let mut masks = BTreeMap::new();
            for (bit, origin) in (0u32..).zip(word) {
                let place = places[origin];
                let rotation = place.wrapping_sub(bit) % 32;
                *masks.entry(place / 32 * 32 + rotation).or_insert(0) |= 1 << bit;
            }
            terms.extend(masks.into_iter().flat_map(<[u32; 2]>::from));
        }
        starts.push((words + 1 + terms.len()) as u32);
        Ok(Self {
            layout,
            table: gpu.constant(&[starts, terms].concat(), "streaming weights")?,
        })
    }

    /// Carries out those of `jobs` that are in this format. `strips` starts with all of them.
    pub(super) fn apply(
        &self,
        work: &mut Work,
        strips: &Buffer,
        jobs: &[Job],
        bank: &Buffer,
    ) -> Result<()> {
        let Layout {
            id, planes, rest, ..
        } = &self.layout;
        let variant = (Kernel::Unstrip.of(THREADS).with("FORMAT", *id as usize))
            .with("PLANES", BAND * planes.len() / WORD)
            .with("REST", BAND * rest / WORD);
        let tiles = jobs
            .iter()
            .filter(|job| job.format == *id)
            .map(|job| job.tiles as usize)
            .max();
        let grid = [tiles.unwrap_or(0).min(MAX_GROUPS), jobs.len(), 1];
        work.dispatch(variant, &[strips, &self.table, bank], &(), grid)
    }
}

/// For each bit that `shuffle` makes of `length` bytes, the number of the bit that it was.
fn origins(length: usize, shuffle: impl Fn(Vec<u8>) -> Result<Vec<u8>>) -> Result<Vec<u32>> {
    let mut origins = vec![0; 8 * length];
    for digit in 0..=(8 * length).ilog2() {
        let byte = |byte: usize| {
            (0..8)
                .map(|bit| (((8 * byte + bit) >> digit & 1) as u8) << bit)
                .sum()
        };
        let shuffled = shuffle((0..length).map(byte).collect())?;
        for (bit, origin) in origins.iter_mut().enumerate() {
            *origin |= u32::from(shuffled[bit / 8] >> (bit % 8) & 1) << digit;
        }
    }
    Ok(origins)
}
