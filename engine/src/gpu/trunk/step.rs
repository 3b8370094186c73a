//! One step's residual stream. Nothing waits for the GPU until the host needs some rows.

use std::{any::Any, ops::Range, sync::Arc, time::Duration};

use super::{GpuBlock, GpuFeedForward, GpuTrunk, feed_forward::add};
use crate::{
    decoder::Batch,
    device::{Activations, ResidentHead, ResidentShard, Share},
    error::{Error, Result},
    gpu::{
        context::lock,
        memory::Buffer,
        products::{Dense, Experts},
        work::{Scratch, View, Work, padded, slabs},
    },
    grouped::{Route, Routes, Rows},
    limits::PAGE_TOKENS,
};

pub(super) struct StepBuffers {
    residual: Buffer,
    table: Buffer,
}

/// A batch as kernels see it.
pub(super) struct Table {
    /// Each row's position and the place of its page table; then each span's first row, end row
    /// and state; then the page tables.
    pub buffer: Buffer,
    /// Each span's positions.
    pub spans: Vec<Range<usize>>,
    pub rows: usize,
}

impl Table {
    /// The place of the spans in the buffer.
    pub(super) fn spans_start(&self) -> u32 {
        2 * self.rows as u32
    }

    fn words(batch: &Batch) -> Vec<u32> {
        let (mut rows, mut spans, mut pages) = (Vec::new(), Vec::new(), Vec::new());
        let pages_start = 2 * batch.rows() + 3 * batch.spans.len();
        for span in &batch.spans {
            let (first_row, end) = (rows.len(), span.start + span.tokens.len());
            let table = (pages_start + pages.len()) as u32;
            rows.extend((span.start..end).map(|position| [position as u32, table]));
            spans.push([first_row as u32, rows.len() as u32, span.state]);
            pages.extend_from_slice(&span.pages[..end.div_ceil(PAGE_TOKENS)]);
        }
        [rows.as_flattened(), spans.as_flattened(), &pages].concat()
    }
}

pub(super) struct Step {
    trunk: Arc<GpuTrunk>,
    residual: View,
    table: Table,
}

impl Step {
    pub(super) fn begin(
        trunk: Arc<GpuTrunk>,
        work: &mut Work,
        batch: &Batch,
        embedded: &Rows,
    ) -> Result<Self> {
        let (rows, width, words) = (embedded.count(), embedded.width(), Table::words(batch));
        let idle = lock(&trunk.idle).pop();
        let (residual, table) = idle.map(|idle| (idle.residual, idle.table)).unzip();
        let reuse =
            |idle: Option<Buffer>, bytes: usize| match idle.filter(|idle| idle.bytes() >= bytes) {
                Some(idle) => Ok(idle),
                None => work
                    .gpu
                    .allocate(work.roomy(bytes), "the activations of a step"),
            };
        let residual = reuse(residual, rows * padded(width) * size_of::<f32>())?;
        let table = reuse(table, size_of_val(&*words))?;
        let residual = View {
            buffer: residual,
            rows: 0..rows,
            width,
        };
        work.write_rows(&residual, embedded.values())?;
        work.write(&table, &words)?;
        let spans = batch
            .spans
            .iter()
            .map(|span| span.start..span.start + span.tokens.len());
        Ok(Self {
            trunk,
            residual,
            table: Table {
                buffer: table,
                spans: spans.collect(),
                rows,
            },
        })
    }

    fn feed_forward_block(&self, block: usize) -> &GpuFeedForward {
        match &self.trunk.blocks[block] {
            GpuBlock::FeedForward(block) => block,
            _ => unreachable!("the decoder routes only feed-forward blocks"),
        }
    }

    /// A feed-forward block's routes, and its input or else no rows.
    fn read_routes(&self, block: usize, with_input: bool) -> Result<(Rows, Routes)> {
        let (block, count) = (self.feed_forward_block(block), self.residual.count());
        let mut work = self.trunk.gpu.work()?;
        let mut routed = block.route(&mut work, &self.residual)?;
        routed.choose(&mut work, count)?;
        let input = match with_input {
            true => self.residual.normed(&block.norm).to_floats(&mut work)?,
            false => self.residual.slice(0..0),
        };
        let span = 0..count * block.per_row * size_of::<Route>();
        let mut values = Vec::new();
        let routes = self.read(work, &input, Some((&routed.routes, span)), &mut values)?;
        Ok((
            Rows::new(input.width, values)?,
            Routes::new(block.per_row, routes)?,
        ))
    }

    /// Appends the rows of `view` to `values`, and returns the routes in `routes`.
    fn read(
        &self,
        work: Work,
        view: &View,
        routes: Option<(&Buffer, Range<usize>)>,
        values: &mut Vec<f32>,
    ) -> Result<Vec<Route>> {
        let flag = (&self.trunk.overflowed, 0..size_of::<u32>());
        let others: Vec<_> = [flag.clone()].into_iter().chain(routes).collect();
        let others = work.read(view, &others, values, || ())?;
        let (overflowed, routes) = others.split_at(flag.1.end);
        if overflowed == [0; 4] {
            return Ok(bytemuck::pod_collect_to_vec(routes));
        }
        let gpu = &self.trunk.gpu;
        gpu.work()?.clear(flag.0, flag.1);
        Err(Error::Input(format!(
            "a key or value is too large for the f16 KV cache of {}, or is not a number; \
             the model's weights may be damaged",
            gpu.name
        )))
    }
}

impl Activations for Step {
    fn mix(&mut self, block: usize) -> Result<()> {
        let (trunk, table) = (&*self.trunk, &self.table);
        let mut work = trunk.gpu.work()?;
        let output = self.residual.increased(trunk.model.residual_scale);
        match &trunk.blocks[block] {
            GpuBlock::Attention(block) => block.mix(&mut work, table, &trunk.overflowed, output),
            GpuBlock::Mamba(block) => block.mix(&mut work, table, output),
            GpuBlock::FeedForward(_) => unreachable!("the decoder mixes no feed-forward block"),
        }
    }

    fn keep(&mut self, rows: &[usize]) -> Result<()> {
        let (first, last) = (rows[0], rows[rows.len() - 1]);
        if last - first + 1 == rows.len() {
            self.residual = self.residual.slice(first..last + 1);
            return Ok(());
        }
        let mut work = self.trunk.gpu.work()?;
        let kept = work.rows(Scratch::Input, rows.len(), self.residual.width)?;
        let mut at = 0;
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            let span = self.residual.slice(run[0]..run[0] + run.len()).span();
            work.copy(&self.residual.buffer, span.clone(), &kept.buffer, at);
            at += span.len();
        }
        work.copy(&kept.buffer, kept.span(), &self.residual.buffer, 0);
        self.residual.rows = kept.rows;
        Ok(())
    }

    fn route(&mut self, block: usize) -> Result<(Rows, Routes)> {
        self.read_routes(block, true)
    }

    fn routes(&mut self, block: usize) -> Result<Routes> {
        Ok(self.read_routes(block, false)?.1)
    }

    fn add_share(&mut self, block: usize, share: Share, routes: &Routes) -> Result<Duration> {
        let (block, gpu) = (self.feed_forward_block(block), &self.trunk.gpu);
        let mut work = gpu.work()?;
        let input = self.residual.normed(&block.norm).to_floats(&mut work)?;
        let output = self.residual.increased(self.trunk.model.residual_scale);
        let sending = gpu.apply_share(
            &mut work,
            share,
            &input,
            (routes.all(), routes.per_row()),
            output,
        )?;
        block.add_post_reduce(&mut work, routes, output)?;
        work.flush().map(|()| sending)
    }

    fn add(&mut self, output: &Rows) -> Result<()> {
        let mut work = self.trunk.gpu.work()?;
        let rows = work.upload(Scratch::Input, output.values(), output.width())?;
        add(
            &mut work,
            &rows.buffer,
            None,
            self.residual.increased(self.trunk.model.residual_scale),
        )
    }

    fn feed_forward(&mut self, block: usize, whole: &dyn ResidentShard) -> Result<bool> {
        let (block, gpu) = (self.feed_forward_block(block), &self.trunk.gpu);
        let usable = |experts: &&Experts| {
            experts.gpu == *gpu && experts.fits(self.residual.width, block.experts)
        };
        let Some(experts) = (whole as &dyn Any).downcast_ref().filter(usable) else {
            return Ok(false);
        };
        let mut work = gpu.work()?;
        for rows in slabs(self.residual.count(), experts.slab(block.per_row)?) {
            let rows = self.residual.slice(rows);
            block.apply(
                &mut work,
                experts,
                rows.increased(self.trunk.model.residual_scale),
            )?;
        }
        Ok(true)
    }

    fn final_rows(&mut self) -> Result<Rows> {
        let mut work = self.trunk.gpu.work()?;
        let normed = self
            .residual
            .normed(&self.trunk.final_norm)
            .to_floats(&mut work)?;
        let mut values = Vec::new();
        self.read(work, &normed, None, &mut values)?;
        Rows::new(normed.width, values)
    }

    fn logits(&mut self, head: &dyn ResidentHead) -> Result<Rows> {
        let (gpu, width) = (&self.trunk.gpu, self.residual.width);
        let usable = |dense: &&Dense| dense.gpu == *gpu && dense.input_width == width;
        let Some(dense) = (head as &dyn Any).downcast_ref().filter(usable) else {
            return head.logits(&self.final_rows()?);
        };
        let mut values = Vec::new();
        for rows in slabs(self.residual.count(), dense.slab()) {
            let mut work = gpu.work()?;
            let logits = work.rows(Scratch::Output, rows.len(), dense.width)?;
            let rows = self.residual.slice(rows);
            dense.apply(
                &mut work,
                rows.normed(&self.trunk.final_norm),
                logits.overwritten(),
            )?;
            self.read(work, &logits, None, &mut values)?;
        }
        Rows::new(dense.width, values)
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        // A step without logits has never been waited for. A failure is kept for the next call.
        _ = self.trunk.gpu.work().and_then(Work::finish);
        let (residual, table) = (self.residual.buffer.clone(), self.table.buffer.clone());
        lock(&self.trunk.idle).push(StepBuffers { residual, table });
    }
}
