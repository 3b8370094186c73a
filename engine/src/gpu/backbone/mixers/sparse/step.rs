//! Running the kernels that include `step.wgsl`.

use bytemuck::{Pod, Zeroable};

use super::super::pass::{Constants, MixerPass};
use crate::{
    error::{Error, Result},
    gpu::{
        backbone::pool::Segment,
        kernels::{Kernel, THREADS, Variant},
        runtime::{Buffer, Scratch, View, Work},
    },
    model::{Norm, Rotary},
};

/// `Step` in `step.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Settings {
    stride: u32,
    spans: u32,
    span_count: u32,
    first_page: u32,
    first_slot: u32,
    slot_size: u32,
    pub first_row: u32,
    pub score_stride: u32,
}

/// What all kernels of one mixer get in one step.
pub(super) struct Launcher {
    pub settings: Settings,
    /// The batch, the constants, the pages and the states.
    buffers: [Buffer; 4],
}

impl Launcher {
    pub(super) fn new(work: &mut Work, pass: &MixerPass, constants: &Buffer) -> Result<Self> {
        if pass.pages.len().max(pass.states.len()) > 1 {
            return Err(Error::Unsupported(
                "the cache of one indexer or compressed attention does not fit in a buffer of this \
                 GPU; choose a smaller cache or fewer sequences"
                    .into(),
            ));
        }
        let unused = work.scratch(Scratch::Unused, 16)?;
        let (pages, states) = (pass.pages.first(), pass.states.first());
        let buffer = |it: Option<&Segment>| it.map_or(&unused, |it| &it.buffer).clone();
        Ok(Self {
            settings: Settings {
                spans: pass.table.spans_start(),
                span_count: pass.table.spans.len() as u32,
                first_page: pages.map_or(0, |it| it.slots.start as u32),
                first_slot: states.map_or(0, |it| it.slots.start as u32),
                slot_size: states.map_or(0, |it| (it.slot_bytes / 16) as u32),
                ..Settings::zeroed()
            },
            buffers: [
                pass.table.buffer.clone(),
                constants.clone(),
                buffer(pages),
                buffer(states),
            ],
        })
    }

    /// `own` are the kernel's further buffers.
    pub(super) fn run(
        &self,
        work: &mut Work,
        kernel: &Variant,
        input: &View,
        own: &[&Buffer],
        [x, y]: [usize; 2],
    ) -> Result<()> {
        let buffers = [&[&input.buffer], &self.buffers.each_ref()[..], own].concat();
        let settings = Settings {
            stride: input.stride(),
            ..self.settings
        };
        work.dispatch(kernel.clone(), &buffers, &settings, [x, y, 1])
    }

    /// Keeps the last rows of `input` in `ring`. Whatever reads the ring must come first.
    pub(super) fn remember(&self, work: &mut Work, ring: Ring, input: &View) -> Result<()> {
        if ring.length == 0 {
            return Ok(());
        }
        let kernel = (Kernel::Remember.of(THREADS).with("FIRST", ring.first))
            .with("LENGTH", ring.length)
            .with("WIDTH", ring.width);
        let grid = [ring.width.div_ceil(4 * THREADS), input.count()];
        self.run(work, &kernel, input, &[], grid)
    }
}

/// `length` rows of `width` floats in a state, from its `first` float on.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    pub first: usize,
    pub length: usize,
    pub width: usize,
}

/// What `head.wgsl` does to a head of `size`.
#[derive(Clone, Copy)]
pub(super) struct HeadSteps<'a> {
    pub size: usize,
    /// An empty gain stands for none.
    pub norm: Option<&'a Norm>,
    pub rotary: Option<&'a Rotary>,
    pub backwards: bool,
}

impl HeadSteps<'_> {
    /// The variant of `kernel` for these steps, whose floats join `constants`.
    pub(super) fn compile(self, kernel: Kernel, constants: &mut Constants) -> Variant {
        let Self { norm, rotary, .. } = self;
        let gain = norm.map_or(&[][..], |it| &it.gain);
        let rope = rotary.map(|it| &it.rope);
        let frequencies = rope.map_or(&[][..], |it| &it.frequencies);
        (kernel.of(THREADS).with("SIZE", self.size))
            .with(
                "NORM",
                norm.map_or(0, |_| if gain.is_empty() { 1 } else { 2 }),
            )
            .with(
                "GAIN",
                if gain.is_empty() {
                    0
                } else {
                    constants.push(gain) as usize
                },
            )
            .float("EPSILON_BITS", norm.map_or(0.0, |it| it.epsilon))
            .with("PAIRS", frequencies.len())
            .with("FREQUENCIES", constants.push_turns(frequencies) as usize)
            .with("ROPE_START", rotary.map_or(0, |it| it.start))
            .flag("INTERLEAVED", rotary.is_some_and(|it| it.interleaved))
            .flag("BACKWARDS", self.backwards)
            .float("MAGNITUDE_BITS", rope.map_or(1.0, |it| it.magnitude))
    }

    /// The kernel that takes heads from column `first` on through these steps.
    pub(super) fn on_heads(self, first: usize, constants: &mut Constants) -> Variant {
        self.compile(Kernel::TurnHeads, constants)
            .with("FIRST", first)
    }
}
