//! A residual of several streams. [`Connection`] has the equations.

use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        products::Dense,
        runtime::{Buffer, Gpu, Scratch, View, Work, padded},
    },
    model::{Connection, LowRank, Sinkhorn},
};

/// One step's streams.
pub(super) struct Streams {
    pub rows: View,
    /// For each row, how the last connection spreads an output.
    pub weights: Buffer,
}

impl Streams {
    /// Of `weights`, for one row of so many `streams`.
    pub(super) fn weight_bytes(streams: usize) -> usize {
        padded(streams * (1 + streams)) * size_of::<f32>()
    }

    /// Runs a kernel that includes `streams.wgsl`, with so many workgroups for each row.
    fn dispatch(
        &self,
        work: &mut Work,
        kernel: &Variant,
        own: &[&Buffer],
        grid: [usize; 2],
    ) -> Result<()> {
        let buffers = [&[&self.rows.buffer, &self.weights], own].concat();
        work.dispatch(
            kernel.clone(),
            &buffers,
            &self.rows.start(),
            [grid[0], grid[1], 1],
        )
    }
}

pub(super) struct LoadedConnection {
    pub streams: usize,
    /// The matrices that take the streams.
    first: Dense,
    constants: Buffer,
    reader: Reader,
    write: Variant,
}

enum Reader {
    Sinkhorn(Variant),
    LowRank {
        normalize: Variant,
        activate: Variant,
        up: Dense,
        mean: Variant,
    },
}

impl LoadedConnection {
    pub(super) fn load(gpu: &Gpu, connection: &Connection, hidden: usize) -> Result<Self> {
        let (streams, mut products) = (connection.streams(), connection.products());
        let in_workgroups = |kernel: Kernel, threads: usize| {
            (kernel.of(threads).with("STREAMS", streams)).with("HIDDEN", hidden)
        };
        let sized = |kernel| in_workgroups(kernel, THREADS);
        let (constants, reader) = match connection {
            Connection::Sinkhorn(block @ Sinkhorn { scales, bias, .. }) => {
                // One workgroup takes a whole row, and waits for memory on each of its turns.
                let threads = 1 << gpu.abilities.threads.min(512).ilog2();
                let kernel = (in_workgroups(Kernel::Sinkhorn, threads).with("LOGITS", bias.len()))
                    .with("ROUNDS", block.rounds)
                    .float("EPSILON_BITS", block.epsilon)
                    .float("NORM_EPSILON_BITS", block.norm_epsilon);
                ([&scales[..], bias].concat(), Reader::Sinkhorn(kernel))
            }
            Connection::LowRank(LowRank { norm, up, .. }) => {
                products.pop();
                let reader = Reader::LowRank {
                    normalize: sized(Kernel::NormalizeStreams)
                        .with("TURNS", hidden.div_ceil(THREADS))
                        .float("EPSILON_BITS", norm.epsilon),
                    activate: (sized(Kernel::LowRank).with("RANK", up.weight.columns()))
                        .flag("WRITES", connection.writes()),
                    up: Dense::load(gpu, &[up])?,
                    mean: sized(Kernel::GatedMean),
                };
                (norm.gain.clone(), reader)
            }
        };
        Ok(Self {
            streams,
            first: Dense::load(gpu, &products)?,
            constants: gpu.constant(&constants, "weights")?,
            write: sized(Kernel::WriteStreams)
                .flag("CARRIES", matches!(reader, Reader::Sinkhorn(_))),
            reader,
        })
    }

    /// Fills `input`, which starts its buffer, for the next block.
    pub(super) fn read(&self, work: &mut Work, streams: &Streams, input: &View) -> Result<()> {
        let (rows, width) = (streams.rows.count(), streams.rows.width);
        let projected = work.rows(Scratch::Projected, rows, self.first.width)?;
        match &self.reader {
            Reader::Sinkhorn(kernel) => {
                (self.first).apply(work, streams.rows.plain(), projected.overwritten())?;
                let buffers = [&projected.buffer, &self.constants, &input.buffer];
                streams.dispatch(work, kernel, &buffers, [rows, 1])
            }
            Reader::LowRank {
                normalize,
                activate,
                up,
                mean,
            } => {
                let normalized = work.rows(Scratch::Heads, rows, width)?;
                let buffers = [&self.constants, &normalized.buffer];
                streams.dispatch(work, normalize, &buffers, [self.streams, rows])?;
                (self.first).apply(work, normalized.plain(), projected.overwritten())?;

                let low = work.rows(Scratch::Mixed, rows, up.input_width)?;
                let buffers = [&projected.buffer, &low.buffer];
                streams.dispatch(
                    work,
                    activate,
                    &buffers,
                    [low.width.div_ceil(THREADS), rows],
                )?;
                let gates = work.rows(Scratch::LatentHeads, rows, width)?;
                up.apply(work, low.plain(), gates.overwritten())?;
                let buffers = [&normalized.buffer, &gates.buffer, &input.buffer];
                streams.dispatch(work, mean, &buffers, [input.width.div_ceil(THREADS), rows])
            }
        }
    }

    /// Takes in that block's `output`, which starts its buffer and is zeros afterwards.
    pub(super) fn write(&self, work: &mut Work, streams: &Streams, output: &View) -> Result<()> {
        let grid = [output.width.div_ceil(THREADS), output.count()];
        streams.dispatch(work, &self.write, &[&output.buffer], grid)
    }
}
