//! Matrix products on resident weights: dense ones, and the grouped operations.

mod bank;
mod dense;
mod experts;
mod router;
mod shapes;
mod share;
mod streaming;
mod unstrip;

use std::any::Any;

use bytemuck::{Pod, Zeroable};
pub(super) use dense::Dense;
pub(super) use experts::Experts;
pub(super) use router::{GpuRouter, Routed};
pub(super) use streaming::can_stream;

use super::{
    kernels::{CHUNK, Kernel, THREADS},
    runtime::{Buffer, Context, Scratch, View, Work, padded},
};
use crate::{error::Result, model::Norm};

/// Values that `mma_product.wgsl` takes at a time.
const STRIDE: usize = 8 * CHUNK;

/// Weights that the GPU loaded and handed out as a trait object, as what they are.
pub(super) fn own<T: Any>(weights: &dyn Any) -> &T {
    weights
        .downcast_ref()
        .expect("a GPU is given only weights that it loaded")
}

/// A norm's gain on the GPU.
pub(super) struct Gain {
    buffer: Buffer,
    epsilon: f32,
}

impl Gain {
    pub(super) fn load(gpu: &Context, norm: &Norm) -> Result<Self> {
        let mut gain = norm.gain.clone();
        gain.resize(padded(gain.len()), 0.0);
        Ok(Self {
            buffer: gpu.constant(&gain, "weights")?,
            epsilon: norm.epsilon,
        })
    }
}

/// The rows that a product takes, which it normalises on the way if there is a `norm`.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub view: &'a View,
    pub norm: Option<&'a Gain>,
}

/// Where a product's rows go.
#[derive(Clone, Copy)]
pub(super) struct Output<'a> {
    pub view: &'a View,
    pub scale: f32,
    /// Whether they are added to what is there.
    pub accumulate: bool,
}

impl View {
    pub(super) fn plain(&self) -> Input<'_> {
        Input {
            view: self,
            norm: None,
        }
    }

    pub(super) fn normed<'a>(&'a self, gain: &'a Gain) -> Input<'a> {
        Input {
            view: self,
            norm: Some(gain),
        }
    }

    pub(super) fn overwritten(&self) -> Output<'_> {
        Output {
            view: self,
            scale: 1.0,
            accumulate: false,
        }
    }

    pub(super) fn increased(&self, scale: f32) -> Output<'_> {
        Output {
            view: self,
            scale,
            accumulate: true,
        }
    }
}

/// Rows as f16 for a tiled product, and what each must be multiplied by.
struct Halves {
    values: Buffer,
    scales: Buffer,
}

impl Input<'_> {
    /// The gain for a kernel to bind.
    fn gain(&self, work: &mut Work) -> Result<Buffer> {
        self.norm.map_or_else(
            || work.scratch(Scratch::Unused, 16),
            |gain| Ok(gain.buffer.clone()),
        )
    }

    /// The rows after their norm, in a temporary.
    pub(super) fn to_floats(self, work: &mut Work) -> Result<View> {
        let floats = work.rows(Scratch::Normed, self.view.count(), self.view.width)?;
        let unused = work.scratch(Scratch::HalfScales, 16)?;
        self.prepare(work, [&floats.buffer, &unused], false, None)?;
        Ok(floats)
    }

    /// The rows as f16, in two temporaries. With `widths`, only so much of each row is there.
    fn to_halves(
        self,
        work: &mut Work,
        [values, scales]: [Scratch; 2],
        widths: Option<&Buffer>,
    ) -> Result<Halves> {
        let unit = if work.gpu.abilities.mma {
            STRIDE
        } else {
            CHUNK
        };
        let row = self.view.width.next_multiple_of(unit) * size_of::<u16>();
        let values = work.scratch(values, self.view.count() * row)?;
        let scales = work.scratch(scales, self.view.count() * size_of::<f32>())?;
        self.prepare(work, [&values, &scales], true, widths)?;
        Ok(Halves { values, scales })
    }

    fn prepare(
        self,
        work: &mut Work,
        [output, scales]: [&Buffer; 2],
        halves: bool,
        widths: Option<&Buffer>,
    ) -> Result<()> {
        let variant = (Kernel::Prepare.of(THREADS).flag("HALVES", halves))
            .flag("INTERLEAVED", halves && work.gpu.abilities.mma)
            .flag("NORMED", self.norm.is_some())
            .flag("RAGGED", widths.is_some());
        let (view, gain) = (self.view, self.gain(work)?);
        let epsilon = self.norm.map_or(0.0, |gain| gain.epsilon);
        let values = [
            view.start(),
            view.stride(),
            view.width as u32,
            epsilon.to_bits(),
        ];
        let buffers = [&view.buffer, &gain, widths.unwrap_or(&gain), output, scales];
        work.dispatch(variant, &buffers, &values, [view.count(), 1, 1])
    }
}

/// `Product` in `product.wgsl`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Product {
    matrices: [[u32; 4]; 3],
    input_start: u32,
    input_stride: u32,
    output_start: u32,
    output_stride: u32,
    tokens: u32,
    routes_per_token: u32,
    scale: f32,
    accumulate: u32,
    norm_width: u32,
    epsilon: f32,
    linear: f32,
    cubic: f32,
    limit: f32,
    offset: f32,
    biased: u32,
    expert_stride: u32,
    heads: u32,
    head_rows: u32,
    earlier_rows: u32,
    padding: u32,
}

impl Product {
    /// The same product on other operands.
    fn between(self, input: Input, output: Output) -> Self {
        Self {
            input_start: input.view.start(),
            input_stride: input.view.stride(),
            output_start: output.view.start(),
            output_stride: output.view.stride(),
            tokens: input.view.count() as u32,
            scale: output.scale,
            accumulate: output.accumulate.into(),
            norm_width: input.view.width as u32,
            epsilon: input.norm.map_or(0.0, |gain| gain.epsilon),
            ..self
        }
    }
}
