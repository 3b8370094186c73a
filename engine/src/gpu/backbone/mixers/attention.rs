//! Attention over a paged cache, between its projections.

mod mma;

use bytemuck::{Pod, Zeroable};

use super::pass::{Constants, GpuMixer, MixerPass};
use crate::{
    error::Result,
    gpu::{
        backbone::pool::Segment,
        kernels::{Kernel, THREADS, Variant},
        runtime::{Buffer, Gpu, Scratch, Work, padded},
    },
    limits::PAGE_TOKENS,
    model::{Attention, AttentionShape, KvFormat, LatentAttention, Rope, Selection},
};

const _: () = assert!(PAGE_TOKENS == 32, "`PAGE` in heads.wgsl");

/// `LOWEST` in `numbers.wgsl`: the sink of a head that has none.
const NO_SINK: f32 = -3.0e38;

/// Workgroups that fill the largest GPUs. With fewer, a long context is shared out.
const FULL: usize = 512;

/// A step is attended in tiles if a span has this many rows, and heads fit in workgroup memory.
const LEAST_TILE: usize = 16;
const LARGEST_TILED_HEAD: usize = 128;

/// `Attention` in `heads.wgsl`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    scale: f32,
    window: u32,
    stride: u32,
    key_start: u32,
    value_start: u32,
    epsilons: [f32; 2],
    magnitude: f32,
    gains: [u32; 2],
    sinks: u32,
    output_stride: u32,
    share: u32,
    shares: u32,
    spans: u32,
    first_page: u32,
    pages: u32,
    resumes: u32,
    value_epsilon: f32,
    least_rows: u32,
    most_rows: u32,
}

/// The sizes that kernels are compiled for, since dividing by a variable is slow.
#[derive(Clone, Copy, Default)]
struct Shape {
    heads: usize,
    kv_heads: usize,
    group: usize,
    skipped: usize,
    head_size: usize,
    /// How many values the queries' norm and the keys' take together, or 0 if there are none.
    runs: [usize; 2],
    normalizes_values: bool,
    rope_pairs: usize,
    /// See [`AttentionShape::latent`]. Rope starts after the latent.
    latent: Option<usize>,
    kv_format: KvFormat,
}

impl Shape {
    fn padded_head(self) -> usize {
        self.head_size.next_multiple_of(16)
    }

    fn of(self, kernel: Kernel) -> Variant {
        self.in_workgroups(kernel, THREADS)
    }

    fn in_workgroups(self, kernel: Kernel, threads: usize) -> Variant {
        (kernel
            .of(threads)
            .with("HEADS", self.heads)
            .with("KV_HEADS", self.kv_heads))
        .with("GROUP", self.group)
        .with("SKIPPED", self.skipped)
        .with("HEAD_SIZE", self.head_size)
        .with("HEAD", self.padded_head())
        .with("STRIPS", self.padded_head() / 16)
        .with("QUERY_RUN", self.runs[0])
        .with("KEY_RUN", self.runs[1])
        .flag("VALUE_NORM", self.normalizes_values)
        .with("PAIRS", self.rope_pairs)
        .with("ROPE_START", self.latent.unwrap_or(0))
        .flag("LATENT", self.latent.is_some())
        .flag("Q8", self.kv_format == KvFormat::Q8)
    }

    /// `attend.wgsl`. Its loops over the largest heads are unrolled only in short runs, since
    /// drivers would take minutes to compile them whole.
    fn row_by_row(self) -> Variant {
        let head = self.padded_head();
        let (strips, turns) = (head / 16, THREADS.div_ceil(THREADS / (head / 8)));
        let (strip_run, turn_run) = match head {
            ..=256 => (strips, turns),
            _ => (1 << strips.trailing_zeros().min(2), 8),
        };
        (self.of(Kernel::Attend).with("TURNS", turns))
            .with("STRIP_RUN", strip_run)
            .with("TURN_RUN", turn_run)
    }

    /// The tiled kernel for subgroups of at most `subgroup` threads, and the queries in its tile.
    fn tiled(self, subgroup: u32) -> (Variant, usize) {
        let queries = THREADS / subgroup as usize * 16;
        let variant = self.of(Kernel::AttendTiles).with("QUERIES", queries);
        (
            variant.with("OWN", PAGE_TOKENS / 4 * queries / THREADS),
            queries,
        )
    }
}

pub(super) struct GpuAttention {
    constants: Buffer,
    settings: Settings,
    shape: Shape,
    /// Where the gate starts in a row of projections.
    gate: Option<u32>,
    selection: Option<Selection>,
}

/// A [`GpuAttention`] before its constants are on the GPU.
struct Draft {
    constants: Constants,
    settings: Settings,
    shape: Shape,
}

impl Draft {
    fn new(
        shape: AttentionShape,
        rope: Option<&Rope>,
        scale: f32,
        sinks: Option<&Vec<f32>>,
    ) -> Self {
        let [queries, keys] = [shape.heads, shape.kv_heads].map(|it| padded(it * shape.head_size));
        let values = if shape.latent.is_some() { 0 } else { keys };
        let frequencies = rope.map_or(&[][..], |rope| &rope.frequencies);
        let mut constants = Constants::default();
        constants.push_turns(frequencies);
        let window = shape.window.and_then(|window| window.try_into().ok());
        let settings = Settings {
            scale,
            window: window.unwrap_or(u32::MAX),
            stride: (queries + keys + values) as u32,
            key_start: queries as u32,
            value_start: (queries + keys) as u32,
            magnitude: rope.map_or(1.0, |rope| rope.magnitude),
            sinks: constants.push(sinks.unwrap_or(&vec![NO_SINK; shape.heads])),
            output_stride: queries as u32,
            ..Default::default()
        };
        let shape = Shape {
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            group: shape.group,
            skipped: shape.skipped,
            head_size: shape.head_size,
            rope_pairs: frequencies.len(),
            latent: shape.latent,
            kv_format: shape.kv_format,
            ..Default::default()
        };
        Self {
            constants,
            settings,
            shape,
        }
    }

    fn load(
        self,
        gpu: &Gpu,
        gate: Option<u32>,
        selection: Option<Selection>,
    ) -> Result<GpuAttention> {
        Ok(GpuAttention {
            constants: gpu.constant(&self.constants.0, "weights")?,
            settings: self.settings,
            shape: self.shape,
            gate,
            selection,
        })
    }
}

impl GpuAttention {
    pub(super) fn load(gpu: &Gpu, block: &Attention) -> Result<Self> {
        let mut draft = Draft::new(
            block.shape(),
            block.rope.as_ref(),
            block.scale,
            block.sinks.as_ref(),
        );
        let Draft {
            constants,
            settings,
            shape,
        } = &mut draft;
        for (index, norm) in block.query_key_norms.iter().flatten().enumerate() {
            shape.runs[index] = norm.gain.len();
            settings.epsilons[index] = norm.epsilon;
            settings.gains[index] = constants.push(&norm.gain);
        }
        shape.normalizes_values = block.value_norm.is_some();
        settings.value_epsilon = block.value_norm.unwrap_or(0.0);
        let gate = block.gate.as_ref().map(|_| settings.stride);
        settings.stride += gate.map_or(0, |_| settings.output_stride);
        draft.load(gpu, gate, block.selection)
    }

    /// The attention inside `block`. Each head's output is as wide as a key.
    pub(super) fn over_latents(gpu: &Gpu, block: &LatentAttention) -> Result<Self> {
        Draft::new(block.shape(), Some(&block.rope), block.scale, None).load(
            gpu,
            None,
            block.selection,
        )
    }

    /// Runs a kernel that includes `heads.wgsl` on one buffer of the cache.
    fn dispatch(
        &self,
        work: &mut Work,
        pass: &MixerPass,
        cache: &Segment,
        call: Call,
    ) -> Result<()> {
        let mut buffers = vec![
            &pass.projected.buffer,
            &pass.table.buffer,
            &self.constants,
            &cache.buffer,
        ];
        buffers.extend(call.output);
        buffers.extend(call.variant.is(Kernel::Attend).then_some(pass.selected));
        let settings = Settings {
            spans: pass.table.spans_start(),
            first_page: cache.slots.start as u32,
            pages: cache.slots.len() as u32,
            ..call.settings
        };
        work.dispatch(call.variant, &buffers, &settings, call.grid)
    }

    /// Writes each row's key and value to the cache.
    fn store(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        pass.pages.iter().try_for_each(|cache| {
            let call = Call {
                variant: self.shape.of(Kernel::Store),
                output: None,
                settings: self.settings,
                grid: [self.shape.kv_heads, pass.table.rows, 1],
            };
            self.dispatch(work, pass, cache, call)
        })
    }

    /// How to spread `rows` rows of up to `context` positions over workgroups.
    fn spread(&self, rows: usize, context: usize, most_queries: usize) -> Spread {
        let Shape {
            heads,
            group,
            skipped,
            ..
        } = self.shape;
        let blocks = context.div_ceil(THREADS);
        // Heads that share a workgroup read their keys once, but leave fewer workgroups.
        let suits = |&queries: &usize| {
            let share_a_kv_head = [heads, group, skipped].iter().all(|it| it % queries == 0);
            share_a_kv_head && rows * heads / queries * blocks >= FULL / 2
        };
        let queries = (2..=most_queries).rev().find(suits).unwrap_or(1);
        // Merging costs as much as another block.
        let wanted = if blocks <= 2 {
            1
        } else {
            FULL / (rows * heads / queries)
        };
        let share = blocks.div_ceil(wanted.clamp(1, THREADS)) * THREADS;
        Spread {
            queries,
            share,
            shares: context.div_ceil(share),
        }
    }

    /// What the indexer selects, if any row of the step has had to choose.
    fn sparse(&self, pass: &MixerPass) -> Option<Selection> {
        (self.selection).filter(|it| it.is_sparse(pass.table.last_position()))
    }

    /// Attends row by row, and first writes each row's key and value if it `stores`.
    fn attend(&self, work: &mut Work, pass: &MixerPass, stores: bool) -> Result<()> {
        let (rows, heads, head) = (pass.table.rows, self.shape.heads, self.shape.padded_head());
        let sparse = self.sparse(pass);
        let context = sparse.map_or(self.context(pass), Selection::first_sparse);
        // Only adapters with cooperative matrices are known to have over 16 KiB for a workgroup.
        let is_roomy = head <= 256 || work.gpu.abilities.cooperative_subgroup.is_some();
        let Spread {
            queries,
            share,
            shares,
        } = self.spread(rows, context, if is_roomy { 4 } else { 2 });
        let segmented = pass.pages.len() > 1;
        let merges = segmented || shares > 1;
        let output = self.output(work, pass, merges.then_some(shares))?;
        for (index, cache) in pass.pages.iter().enumerate() {
            let call = Call {
                variant: (self.shape.row_by_row())
                    .with("QUERIES", queries)
                    .with("RATIO", sparse.map_or(1, |it| it.ratio))
                    .with("BUDGET", sparse.map_or(0, |it| it.budget))
                    .flag("STORES", stores)
                    .flag("SEGMENTED", segmented),
                output: Some(&output),
                settings: Settings {
                    share: share as u32,
                    shares: shares as u32,
                    resumes: (index > 0).into(),
                    ..self.settings
                },
                grid: [heads / queries, shares, rows],
            };
            self.dispatch(work, pass, cache, call)?;
        }
        if merges {
            self.merge(work, pass, &output, shares)?;
        }
        Ok(())
    }

    /// The most positions that any row sees.
    fn context(&self, pass: &MixerPass) -> usize {
        let longest = pass.table.spans.iter().map(|span| span.end).max();
        longest.unwrap_or(1).min(self.settings.window as usize)
    }

    /// Where a kernel writes: the heads' outputs, or so many `shares` of each that are to be merged.
    fn output(&self, work: &mut Work, pass: &MixerPass, shares: Option<usize>) -> Result<Buffer> {
        let Some(shares) = shares else {
            return Ok(pass.mixed.buffer.clone());
        };
        let floats = pass.table.rows * self.shape.heads * shares * (self.shape.padded_head() + 2);
        work.scratch(Scratch::Partials, floats * size_of::<f32>())
    }

    fn merge(
        &self,
        work: &mut Work,
        pass: &MixerPass,
        partials: &Buffer,
        shares: usize,
    ) -> Result<()> {
        let (rows, heads, head) = (pass.table.rows, self.shape.heads, self.shape.padded_head());
        let sizes = [shares, self.shape.head_size, head].map(|size| size as u32);
        let values = [sizes[0], sizes[1], sizes[2], self.settings.output_stride];
        let buffers = [partials, &pass.mixed.buffer];
        work.dispatch(
            Kernel::Merge.of(THREADS),
            &buffers,
            &values,
            [heads, rows, 1],
        )
    }
}

/// One run of an attention kernel.
struct Call<'a> {
    variant: Variant,
    output: Option<&'a Buffer>,
    settings: Settings,
    grid: [usize; 3],
}

/// What one workgroup of the row-by-row kernel takes.
struct Spread {
    /// Query heads of one row.
    queries: usize,
    /// Positions.
    share: usize,
    /// How many workgroups share a query.
    shares: usize,
}

impl GpuMixer for GpuAttention {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        self.store_and_attend(work, pass)?;
        let Some(start) = self.gate else {
            return Ok(());
        };
        let Settings {
            stride,
            output_stride,
            ..
        } = self.settings;
        let buffers = [&pass.projected.buffer, &pass.mixed.buffer];
        let grid = [pass.mixed.width.div_ceil(THREADS), pass.table.rows, 1];
        work.dispatch(
            Kernel::Gate.of(THREADS),
            &buffers,
            &[start, stride, output_stride],
            grid,
        )
    }
}

impl GpuAttention {
    fn store_and_attend(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let (spans, one_buffer) = (&pass.table.spans, pass.pages.len() == 1);
        if self.sparse(pass).is_some() {
            self.store(work, pass)?;
            return self.attend(work, pass, false);
        }
        // In decoding no row reads another's key, so the attending kernel can store it.
        let stores = one_buffer && spans.len() == pass.table.rows;
        if !stores {
            self.store(work, pass)?;
        }
        if work.gpu.abilities.mma && one_buffer && self.suits_mma(pass) {
            return self.attend_with_mma(work, pass, stores);
        }
        let longest = spans.iter().map(|span| span.len()).max().unwrap_or(0);
        let tiles =
            one_buffer && longest >= LEAST_TILE && self.shape.head_size <= LARGEST_TILED_HEAD;
        let Some(subgroup) = work.gpu.abilities.cooperative_subgroup.filter(|_| tiles) else {
            return self.attend(work, pass, stores);
        };
        let (variant, queries) = self.shape.tiled(subgroup);
        let call = Call {
            variant,
            output: Some(&pass.mixed.buffer),
            settings: self.settings,
            grid: [self.shape.heads, longest.div_ceil(queries), spans.len()],
        };
        self.dispatch(work, pass, &pass.pages[0], call)
    }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn cooperative_attention_is_valid() {
    for (subgroup, head_size) in [(32, 16), (32, LARGEST_TILED_HEAD), (64, 80)] {
        let shape = Shape {
            heads: 4,
            kv_heads: 2,
            group: 2,
            head_size,
            rope_pairs: 4,
            kv_format: if head_size == 80 {
                KvFormat::Q8
            } else {
                KvFormat::F16
            },
            ..Default::default()
        };
        shape
            .tiled(subgroup)
            .0
            .validate(&crate::gpu::tests::cooperative(subgroup));
    }
}
