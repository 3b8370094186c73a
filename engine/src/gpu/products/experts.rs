//! The grouped operations on a shard.

use std::{f32::consts::PI, ops::Range};

use super::{
    Halves, Input, Output, Product, Routed,
    bank::{Bank, MAX_ROWS, VECTOR, banked_bytes, formats, table_bytes},
    shapes::{Extent, Stream, Tile, Weights, grouped_dataflow},
};
use crate::{
    device::DataflowPolicy,
    device::{Accelerator, ResidentShard, Share},
    error::{Error, Result},
    gpu::{
        kernels::{CHUNK, Formats, Kernel, THREADS},
        runtime::{Gpu, Scratch, Work, padded, slabs},
    },
    grouped::{Activation, Expert, Gate, LayerShard, Routes, Rows},
    weights::{Format, Linear},
};

/// Routes in one slab of rows, so that a grid's side stays under 65,536.
const MAX_SLOTS: usize = 1 << 15;

/// `UP` and `DOWN` in `product.wgsl`.
const UP: usize = 1;
const DOWN: usize = 2;

/// A shard on the GPU.
pub(in crate::gpu) struct Experts {
    pub gpu: Gpu,
    hidden: usize,
    layer_experts: usize,
    gated: bool,
    /// Holds the activation's settings.
    product: Product,
    /// Their sums are added in order.
    groups: Vec<Group>,
}

/// Pieces of different experts that fit in one bank.
struct Group {
    bank: Bank,
    pieces: usize,
    /// Of the widest piece, padded.
    width: usize,
    up_formats: Formats,
    down_formats: Formats,
    /// `expert_stride` in `product.wgsl`.
    stride: u32,
}

fn piece_bytes(piece: &Expert) -> usize {
    piece
        .linears()
        .map(|linear| banked_bytes(linear.weight.shape()))
        .sum()
}

/// Cuts `piece` along its intermediate axis into parts of at most `portion` bytes.
fn cut(piece: &Expert, portion: usize) -> Vec<Expert> {
    let part = |columns: Range<usize>| Expert {
        gate: piece
            .gate
            .as_ref()
            .map(|gate| gate.slice_rows(columns.clone())),
        up: piece.up.slice_rows(columns.clone()),
        down: piece.down.weight.slice_columns(columns).into(),
    };
    let unit = piece.down.weight.format().block_values().max(CHUNK);
    let units = portion / piece_bytes(&part(0..unit.min(piece.width())));
    slabs(piece.width(), (units * unit).clamp(unit, MAX_ROWS))
        .map(part)
        .collect()
}

impl Experts {
    pub(in crate::gpu) fn load(gpu: &Gpu, shard: &LayerShard) -> Result<Self> {
        if shard.hidden() > MAX_ROWS {
            let problem = format!("a GPU takes rows of at most {MAX_ROWS} values");
            return Err(Error::Unsupported(problem));
        }
        let portion = gpu.abilities.portion;
        let mut groups: Vec<Vec<(usize, Expert)>> = Vec::new();
        let mut room = 0;
        for (expert, piece) in shard.pieces() {
            for (index, part) in cut(piece, portion).into_iter().enumerate() {
                let bytes = piece_bytes(&part);
                match groups.last_mut() {
                    Some(group) if index == 0 && bytes <= room => group.push((*expert, part)),
                    _ => {
                        groups.push(vec![(*expert, part)]);
                        room = portion;
                    }
                }
                room = room.saturating_sub(bytes);
            }
        }
        let load = |pieces: &Vec<(usize, Expert)>| {
            let mut table: Vec<[Option<&Linear>; 3]> = vec![[None; 3]; shard.layer_experts()];
            for (expert, Expert { gate, up, down }) in pieces {
                table[*expert] = [gate.as_ref(), Some(up), Some(down)];
            }
            Bank::load(gpu, table.as_flattened())
        };
        let banks = groups.iter().map(load).collect::<Result<_>>()?;
        Ok(Self::new(
            gpu,
            shard.activation(),
            [shard.hidden(), shard.layer_experts()],
            banks,
        ))
    }

    /// Each of `banks` has three entries for each expert of the layer.
    pub(super) fn new(
        gpu: &Gpu,
        activation: Activation,
        [hidden, layer_experts]: [usize; 2],
        banks: Vec<Bank>,
    ) -> Self {
        let mut product = Product::default();
        if let Activation::GatedProduct(gated) = activation {
            let root = (8.0 / PI).sqrt();
            (product.linear, product.cubic) = match gated.gate {
                Gate::Swish { alpha } => (alpha, 0.0),
                Gate::GeluTanh => (root, root * 0.044715),
            };
            product.limit = gated.limit.unwrap_or(f32::MAX).min(f32::MAX);
            product.offset = gated.offset;
        }
        let groups = banks.into_iter().map(Group::new).collect();
        let gated = activation != Activation::Relu2;
        Self {
            gpu: gpu.clone(),
            hidden,
            layer_experts,
            gated,
            product,
            groups,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    fn widest(&self) -> usize {
        self.groups
            .iter()
            .map(|group| group.width)
            .max()
            .unwrap_or(0)
    }

    /// How many rows of `per_row` routes [`Self::apply`] takes at a time.
    pub(in crate::gpu) fn slab(&self, per_row: usize) -> Result<usize> {
        if per_row > MAX_SLOTS {
            let problem = format!("a GPU takes at most {MAX_SLOTS} routes for a row");
            return Err(Error::Unsupported(problem));
        }
        let slots =
            self.gpu.temporary() / (padded(self.widest().max(self.hidden)) * size_of::<f32>());
        Ok((slots.min(MAX_SLOTS) / per_row).max(1))
    }

    /// The reducible sum of one slab. `input` and `output` may be the same rows.
    pub(in crate::gpu) fn apply(
        &self,
        work: &mut Work,
        input: Input,
        routed: &mut Routed,
        output: Output,
    ) -> Result<()> {
        let outputs = (0..).map(|index| Output {
            accumulate: output.accumulate || index > 0,
            ..output
        });
        let mut groups = self.groups.iter().zip(outputs);
        let (tokens, slots) = (input.view.count(), input.view.count() * routed.per_row);
        let weights = (2 + usize::from(self.gated)) * self.hidden * self.widest();
        let mut formats = self
            .groups
            .iter()
            .flat_map(|group| [group.up_formats, group.down_formats]);
        let exact = formats.any(Formats::need_full_precision);
        match grouped_dataflow(
            &self.gpu.abilities,
            tokens,
            slots,
            self.layer_experts,
            weights,
        ) {
            DataflowPolicy::WeightStationary if !exact => {
                routed.choose(work, tokens)?;
                let halves = match routed.halves.take() {
                    Some(halves) => halves,
                    None => input.to_halves(work, [Scratch::Halves, Scratch::HalfScales], None)?,
                };
                groups.try_for_each(|(group, output)| {
                    self.tile(work, group, (input, &halves), routed, output)
                })
            }
            _ => {
                // The first group's output would otherwise change the next one's input.
                let copy =
                    (self.groups.len() > 1 && input.norm.is_some()).then(|| input.to_floats(work));
                let copy = copy.transpose()?;
                let input = copy.as_ref().map_or(input, |copy| copy.plain());
                groups
                    .try_for_each(|(group, output)| self.stream(work, group, input, routed, output))
            }
        }
    }

    fn stream(
        &self,
        work: &mut Work,
        group: &Group,
        input: Input,
        routed: &mut Routed,
        output: Output,
    ) -> Result<()> {
        let (abilities, bank) = (&self.gpu.abilities, &group.bank);
        let (tokens, per_row) = (input.view.count(), routed.per_row);
        let (slots, hidden, width) = (tokens * per_row, padded(self.hidden), padded(group.width));
        let product = group.product(self.product, per_row);
        let between = work.rows(Scratch::Intermediate, slots, width)?;
        let gain = input.gain(work)?;

        let up = Stream::new(abilities, slots * width, hidden / CHUNK, self.gated);
        let shape = |kernel| {
            up.of(kernel, input.norm.is_some())
                .flag("GATED", self.gated)
        };
        let (variant, routing) = routed.stream_up(work, tokens, shape)?;
        let operands: Vec<_> = [&input.view.buffer, &gain]
            .into_iter()
            .chain(&routing)
            .collect();
        work.dispatch(
            variant.reading(group.up_formats),
            &bank.bindings(&between.buffer, &operands),
            &Product {
                biased: bank.biased.into(),
                ..product.between(input, between.overwritten())
            },
            // The last workgroup is for `keep_routes`.
            [width / up.rows + 1, slots, 1],
        )?;
        let down = Stream::new(abilities, tokens * hidden, per_row * width / CHUNK, false);
        work.dispatch(
            down.of(Kernel::StreamDown, false)
                .reading(group.down_formats),
            &bank.bindings(
                &output.view.buffer,
                &[&between.buffer, &gain, &routed.routes],
            ),
            &product.between(between.plain(), output),
            [hidden / down.rows, tokens, 1],
        )
    }

    fn tile(
        &self,
        work: &mut Work,
        group: &Group,
        (input, halves): (Input, &Halves),
        &Routed {
            ref routes,
            per_row,
            ..
        }: &Routed,
        output: Output,
    ) -> Result<()> {
        let (bank, tokens) = (&group.bank, input.view.count());
        let (slots, hidden, width) = (tokens * per_row, padded(self.hidden), padded(group.width));
        let product = group.product(self.product, per_row);
        let busy = group.pieces.min(slots);
        // Most experts should fit their routes in as few tiles as the average one.
        let typical = (slots * 5 / 4).div_ceil(self.layer_experts).min(slots);
        let extent = |lines: usize| Extent {
            tokens: typical,
            matrices: busy,
            lines,
        };
        let tile_tokens = extent(hidden.min(width)).tile_tokens(&self.gpu.abilities);
        let tile_count = slots / tile_tokens + busy;
        let tile = |lines: usize, columns: usize, formats: Formats, gated: bool| {
            let weights = Weights {
                formats,
                chunks: columns / CHUNK,
                gated,
                of_experts: true,
                accumulates: false,
            };
            Tile::new(
                &self.gpu.abilities,
                extent(lines << usize::from(gated)),
                tile_tokens,
                weights,
            )
        };
        let up = tile(width, hidden, group.up_formats, self.gated);
        let down = tile(hidden, width, group.down_formats, false);

        let tiles = work.scratch(Scratch::Tiles, tile_count * size_of::<[u32; 4]>())?;
        let order = work.scratch(Scratch::Slots, slots * size_of::<u32>())?;
        let widths = work.scratch(Scratch::Widths, slots * size_of::<u32>())?;
        let threads = (1 << self.gpu.abilities.threads.ilog2()).min(1024);
        work.dispatch(
            Kernel::Schedule
                .of(threads)
                .with("EXPERTS", self.layer_experts.next_multiple_of(512)),
            &[&bank.weights, routes, &tiles, &order, &widths],
            &[slots, tile_count, tile_tokens].map(|value| value as u32),
            [1; 3],
        )?;

        let between = work.rows(Scratch::Intermediate, slots, width)?;
        work.dispatch(
            up.variant.with("WHICH", UP),
            &bank.bindings(
                &between.buffer,
                &[&halves.values, &halves.scales, &tiles, &order],
            ),
            &product.between(input, between.overwritten()),
            [width.div_ceil(up.columns), tile_count, 1],
        )?;
        let temporaries = [Scratch::IntermediateHalves, Scratch::IntermediateScales];
        let halves = between
            .plain()
            .to_halves(work, temporaries, Some(&widths))?;
        let terms = work.rows(Scratch::Partials, slots, hidden)?;
        work.dispatch(
            down.variant.with("WHICH", DOWN),
            &bank.bindings(
                &terms.buffer,
                &[&halves.values, &halves.scales, &tiles, &order],
            ),
            &product.between(between.plain(), terms.overwritten()),
            [hidden.div_ceil(down.columns), tile_count, 1],
        )?;
        work.dispatch(
            Kernel::Combine
                .of(THREADS)
                .reading(Formats::from_iter([Format::F32])),
            &bank.bindings(&output.view.buffer, &[&terms.buffer, routes, &widths]),
            &product.between(terms.plain(), output),
            [hidden.div_ceil(THREADS), tokens, 1],
        )
    }
}

impl Group {
    fn new(bank: Bank) -> Self {
        let experts: &[[[u32; 4]; 3]] = bank.table.as_chunks().0;
        let shapes = |entries: &[[u32; 4]; 3]| entries.map(|[_, rows, shape, _]| (rows, shape));
        let alike = experts
            .iter()
            .all(|entries| shapes(entries) == shapes(&experts[0]));
        let stride = (bank.bytes - table_bytes(bank.table.len())) / experts.len() / VECTOR;
        let widths = experts.iter().map(|entries| entries[UP][1] as usize);
        Self {
            stride: if alike { stride as u32 } else { 0 },
            pieces: widths.clone().filter(|&width| width > 0).count(),
            width: widths.max().unwrap_or(0),
            up_formats: formats(experts.iter().flat_map(|entries| &entries[..DOWN])),
            down_formats: formats(experts.iter().map(|entries| &entries[DOWN])),
            bank,
        }
    }

    /// What the group's kernels share, with the settings of `activation`.
    fn product(&self, activation: Product, per_row: usize) -> Product {
        let matrices = self.bank.table.as_chunks().0[0];
        Product {
            matrices,
            expert_stride: self.stride,
            routes_per_token: per_row as u32,
            ..activation
        }
    }
}

impl ResidentShard for Experts {
    fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Rows> {
        let share = Share {
            resident: Some(self),
            streamed: None,
        };
        Ok(self.gpu.partial(share, (rows, routes), &mut || ())?.0)
    }
}
