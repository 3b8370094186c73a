//! Matrices that take the same input, computed together.

use super::{
    Halves, Input, Output, Product,
    bank::{Bank, MAX_ROWS, banked_bytes},
    shapes::{Extent, Stream, Tile, Weights, dense_dataflow},
};
use crate::{
    device::{DataflowPolicy, ResidentHead},
    error::Result,
    footprint::LOGIT_BYTES,
    gpu::{
        kernels::{CHUNK, Formats, Kernel},
        runtime::{Gpu, Scratch, View, Work, padded, slabs},
    },
    grouped::{Recycler, Rows},
    limits::MAX_STEP_ROWS,
    weights::{Format, Linear},
};

/// The matrices that one dispatch can name.
const STACK: usize = 3;

/// One or more linears. Their outputs lie side by side, each padded.
pub(in crate::gpu) struct Dense {
    pub gpu: Gpu,
    pub input_width: usize,
    /// Of the output, without the last padding.
    pub width: usize,
    /// If not 1, the rows are so many equal runs, each with an input of its own.
    heads: usize,
    banks: Vec<(Bank, Formats)>,
    /// For its logits, if it is an output head.
    pub recycler: Recycler,
}

impl Dense {
    pub(in crate::gpu) fn load(gpu: &Gpu, linears: &[&Linear]) -> Result<Self> {
        let portion = gpu.abilities.portion;
        let mut stacks: Vec<Vec<Linear>> = Vec::new();
        let mut room = 0;
        for linear in linears {
            let chunk_of_rows = banked_bytes(linear.weight.slice_rows(0..1).shape());
            let most_rows = (portion / chunk_of_rows * CHUNK).clamp(CHUNK, MAX_ROWS * 2);
            for part in slabs(linear.weight.rows(), most_rows).map(|rows| linear.slice_rows(rows)) {
                let bytes = banked_bytes(part.weight.shape());
                let rows = |stack: &[Linear]| stack.iter().map(|l| l.weight.rows()).sum::<usize>();
                // F32 takes the slower, exact kernel, and must not drag other formats along.
                let is_exact = |linear: &Linear| linear.weight.format() == Format::F32;
                match stacks.last_mut() {
                    Some(stack)
                        if stack.len() < STACK
                            && bytes <= room
                            && rows(stack) < MAX_ROWS
                            && is_exact(&stack[0]) == is_exact(&part) =>
                    {
                        stack.push(part);
                    }
                    _ => {
                        stacks.push(vec![part]);
                        room = portion;
                    }
                }
                room = room.saturating_sub(bytes);
            }
        }
        let load = |stack: &Vec<Linear>| {
            let bank = Bank::load(gpu, &stack.iter().map(Some).collect::<Vec<_>>())?;
            Ok((
                bank,
                stack.iter().map(|linear| linear.weight.format()).collect(),
            ))
        };
        Ok(Self {
            gpu: gpu.clone(),
            input_width: linears[0].weight.columns(),
            width: linears
                .iter()
                .fold(0, |width, linear| padded(width) + linear.weight.rows()),
            heads: 1,
            recycler: Recycler::default(),
            banks: stacks.iter().map(load).collect::<Result<_>>()?,
        })
    }

    /// A matrix for each of `heads` heads, one below another and each of whole chunks of rows.
    pub(in crate::gpu) fn load_heads(gpu: &Gpu, linear: &Linear, heads: usize) -> Result<Self> {
        Ok(Self {
            heads,
            ..Self::load(gpu, &[linear])?
        })
    }

    /// Multiplies each head's matrix by the start of that head in `input`, where every head is
    /// whole chunks.
    pub(in crate::gpu) fn apply_to_heads(
        &self,
        work: &mut Work,
        input: &View,
        output: &View,
    ) -> Result<()> {
        let heads = self.heads;
        // A grid's side must stay under 65,536.
        for rows in slabs(input.count(), usize::from(u16::MAX) / heads) {
            let (some, output) = (input.slice(rows.clone()), output.slice(rows));
            let by_head = View {
                rows: some.rows.start * heads..some.rows.end * heads,
                width: some.width / heads,
                buffer: some.buffer,
            };
            self.apply(work, by_head.plain(), output.overwritten())?;
        }
        Ok(())
    }

    pub(in crate::gpu) fn apply(
        &self,
        work: &mut Work,
        input: Input,
        output: Output,
    ) -> Result<()> {
        self.apply_keeping(work, input, output).map(drop)
    }

    /// As [`Dense::apply`]. Gives the input as f16, if it had to make that.
    pub(super) fn apply_keeping(
        &self,
        work: &mut Work,
        input: Input,
        output: Output,
    ) -> Result<Option<Halves>> {
        let (abilities, tokens) = (&self.gpu.abilities, input.view.count() / self.heads);
        let head_rows = self.width / self.heads;
        // All lines of a tile take the same input.
        let is_whole = |rows: usize| rows.is_multiple_of(Tile::WIDEST);
        let tiles_fit = self.heads == 1
            || is_whole(head_rows) && self.banks.iter().all(|(it, _)| is_whole(it.rows));
        let exact = self
            .banks
            .iter()
            .all(|(_, formats)| formats.need_full_precision());
        let halves = match dense_dataflow(abilities, tokens, self.width, self.input_width) {
            DataflowPolicy::WeightStationary if tiles_fit && !exact => {
                Some(input.to_halves(work, [Scratch::Halves, Scratch::HalfScales], None)?)
            }
            _ => None,
        };
        let (gain, chunks) = (input.gain(work)?, input.view.stride() as usize / CHUNK);
        let mut product = Product {
            tokens: tokens as u32,
            heads: self.heads as u32,
            head_rows: head_rows as u32,
            ..Product::default().between(input, output)
        };
        for (bank, formats) in &self.banks {
            product.matrices =
                std::array::from_fn(|i| bank.table.get(i).copied().unwrap_or([0; 4]));
            product.biased = bank.biased.into();
            let halves = halves.as_ref().filter(|_| !formats.need_full_precision());
            let (variant, grid, operands) = if let Some(halves) = halves {
                let extent = Extent {
                    tokens,
                    matrices: 1,
                    lines: bank.rows,
                };
                let weights = Weights {
                    formats: *formats,
                    chunks,
                    gated: false,
                    of_experts: false,
                    accumulates: output.accumulate,
                };
                let width = extent.tile_tokens(abilities);
                let tile = Tile::new(abilities, extent, width, weights);
                let grid = [tokens.div_ceil(width), bank.rows.div_ceil(tile.columns), 1];
                (tile.variant, grid, [&halves.values, &halves.scales])
            } else {
                let stream = Stream::new(abilities, tokens * bank.rows, chunks, false);
                let variant = stream.of(Kernel::StreamDense, input.norm.is_some());
                (
                    variant,
                    [tokens, bank.rows / stream.rows, 1],
                    [&input.view.buffer, &gain],
                )
            };
            let buffers = bank.bindings(&output.view.buffer, &operands);
            work.dispatch(
                variant.flag("BY_HEADS", self.heads > 1).reading(*formats),
                &buffers,
                &product,
                grid,
            )?;
            product.output_start += bank.rows as u32;
            product.earlier_rows += bank.rows as u32;
        }
        Ok(halves)
    }

    /// How many rows to compute at a time when this is an output head.
    pub(in crate::gpu) fn slab(&self) -> usize {
        let row = padded(self.width.max(self.input_width)) * size_of::<f32>();
        (self.gpu.temporary().min(LOGIT_BYTES) / row).clamp(1, MAX_STEP_ROWS)
    }
}

impl ResidentHead for Dense {
    fn logits(&self, rows: &Rows) -> Result<Rows> {
        self.gpu.round_trip(
            rows,
            self.slab(),
            self.width,
            || (),
            |work, _, input, output| self.apply(work, input.plain(), output.overwritten()),
        )
    }
}
