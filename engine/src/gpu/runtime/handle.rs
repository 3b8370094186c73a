//! An opened GPU, as the rest of the device holds it.

use std::{
    ops::{Deref, Range},
    sync::{Arc, Mutex},
};

use super::{
    context::Context,
    submit::Submitter,
    transfer::HELPERS,
    view::{View, padded, slabs},
    work::{Recorder, Scratch, Work},
};
use crate::{
    error::Result,
    gpu::driver::{self, Connection, GpuOptions, Guarded},
    grouped::Rows,
    sync::lock,
};

/// Threads that together encode faster than any GPU runs.
const ENCODERS: usize = 3;

/// A shared handle to an opened GPU.
#[derive(Clone)]
pub(in crate::gpu) struct Gpu(Arc<Guarded<Opened>>);

/// The recorder's threads end before the context closes the device.
struct Opened {
    recorder: Mutex<Recorder>,
    context: Context,
}

impl Deref for Gpu {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0.context
    }
}

impl Gpu {
    /// Opens an adapter with a budget and temporaries of its own.
    pub(in crate::gpu) fn open(
        options: &GpuOptions,
        connect: impl FnOnce(&'static wgpu::Adapter) -> Result<Arc<Connection>>,
    ) -> Result<Self> {
        let adapter = driver::choose(options)?;
        let connection = connect(adapter)?;
        let budget = options
            .memory
            .into_iter()
            .chain(driver::free_memory(adapter))
            .min();
        let mut context = Context::new(adapter.get_info(), connection.clone(), budget);
        if context.abilities.mma {
            context.abilities.mma =
                Context::new(adapter.get_info(), connection, None).mma_works()?;
        }
        let helpers = ENCODERS.min(*HELPERS);
        let submitter = Submitter::new(
            &context.device,
            &context.queue,
            &context.memory.spares,
            helpers,
        );
        let recorder = Mutex::new(Recorder::new(submitter));
        Ok(Self(Arc::new(Guarded::new(Opened { recorder, context }))))
    }

    /// Takes the device's list of commands.
    pub(in crate::gpu) fn work(&self) -> Result<Work<'_>> {
        self.check()?;
        self.tick();
        Ok(Work {
            gpu: self,
            recorder: lock(&self.0.recorder),
        })
    }

    /// How many rows of `width` fit in a temporary.
    pub(in crate::gpu) fn slab_of_rows(&self, width: usize) -> usize {
        (self.temporary() / (padded(width) * size_of::<f32>())).max(1)
    }

    /// Computes `rows`, at most `slab` at a time, into rows of `width`. `meanwhile` is called while
    /// the GPU works on the first.
    pub(in crate::gpu) fn round_trip(
        &self,
        rows: &Rows,
        slab: usize,
        width: usize,
        meanwhile: impl FnOnce(),
        mut compute: impl FnMut(&mut Work, Range<usize>, &View, &View) -> Result<()>,
    ) -> Result<Rows> {
        let mut meanwhile = Some(meanwhile);
        let mut values = Vec::with_capacity(rows.count() * width);
        for range in slabs(rows.count(), slab) {
            let mut work = self.work()?;
            let output = work.rows(Scratch::Output, range.len(), width)?;
            let part = &rows.values()[range.start * rows.width()..range.end * rows.width()];
            let input = work.upload(Scratch::Input, part, rows.width())?;
            compute(&mut work, range, &input, &output)?;
            work.read(&output, &[], &mut values, || {
                meanwhile.take().map_or((), |task| task())
            })?;
        }
        Rows::new(width, values)
    }
}
