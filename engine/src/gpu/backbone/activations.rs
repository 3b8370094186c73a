//! One step's residual stream. Nothing waits for the GPU until the host needs some rows.

use std::{ops::Range, sync::Arc, time::Duration};

use super::{
    layers::{GpuBackbone, StepBuffers},
    mixers::{LoadedMixer, StepInputs},
    routing::add,
    streams::Streams,
    table::BatchTable,
};
use crate::{
    device::{
        AcceleratorActivations, Activations, ResidentBackbone, ResidentHead, ResidentShard, Share,
    },
    error::Result,
    gpu::{
        products::{Dense, Experts, Input, Output, Routed, own},
        runtime::{Buffer, Scratch, View, Work, padded, slabs},
    },
    grouped::{Route, Routes, Rows},
    model::{Backbone, Batch, CacheSize, Extras},
    sync::lock,
};

impl ResidentBackbone for GpuBackbone {
    fn push(&mut self, layer: &Backbone) -> Result<()> {
        self.load(layer)
    }

    fn reserve(&self, size: CacheSize) -> Result<()> {
        self.grow(&mut self.gpu.work()?, size, size)
    }

    fn begin(self: Arc<Self>, batch: &Batch, input: Rows) -> Result<Box<dyn Activations>> {
        let gpu = self.gpu.clone();
        let stream_count = self.connections.first().map_or(1, |it| it.streams);
        let (mut work, rows, width) = (gpu.work()?, input.count(), input.width() / stream_count);
        let mut idle = lock(&self.idle).pop();
        let outputs = idle.as_mut().and_then(|idle| idle.outputs.take());
        let window_table = idle.as_mut().and_then(|idle| idle.window_table.take());
        let selected = idle.as_mut().and_then(|idle| idle.selected.take());
        let streams = idle.as_mut().and_then(|idle| idle.streams.take());
        let weights = idle.as_mut().and_then(|idle| idle.stream_weights.take());
        let (residual, table) = idle.map(|idle| (idle.residual, idle.table)).unzip();

        let table = write_table(&mut work, table, batch, None)?;
        let window_table = match self.window() {
            None => None,
            window => Some(write_table(&mut work, window_table, batch, window)?),
        };
        let needed = CacheSize {
            pages: table.slots.pages.end,
            window_pages: window_table.as_ref().map_or(0, |it| it.slots.pages.end),
            states: table.slots.states.end,
        };
        self.make_room(&mut work, needed)?;

        let residual = View {
            buffer: reuse(&work, residual, rows * padded(width) * size_of::<f32>())?,
            rows: 0..rows,
            width,
        };
        let outputs = match self.output_norms.is_empty() && self.connections.is_empty() {
            true => None,
            false => Some(View {
                buffer: reuse(&work, outputs, 2 * residual.span().len())?,
                rows: 0..2 * rows,
                width,
            }),
        };
        outputs
            .iter()
            .for_each(|it| work.clear(&it.buffer, residual.span()));
        let selected = (self.budget > 0)
            .then(|| reuse(&work, selected, rows * self.budget * size_of::<u32>()));
        let streams = match stream_count {
            1 => None,
            _ => Some(Streams {
                rows: View {
                    buffer: reuse(
                        &work,
                        streams,
                        rows * padded(input.width()) * size_of::<f32>(),
                    )?,
                    rows: 0..rows,
                    width: input.width(),
                },
                weights: reuse(&work, weights, rows * Streams::weight_bytes(stream_count))?,
            }),
        };
        work.write_rows(
            streams.as_ref().map_or(&residual, |it| &it.rows),
            input.values(),
        )?;
        Ok(Box::new(GpuActivations {
            backbone: self,
            tokens: batch.tokens().collect(),
            residual,
            streams,
            connection: 0,
            selected: selected.transpose()?,
            ngrams: None,
            outputs,
            diverted: None,
            table,
            window_table,
        }))
    }
}

/// The table of `batch` for layers with that sliding `window`, in `idle` if it fits there.
fn write_table(
    work: &mut Work,
    idle: Option<Buffer>,
    batch: &Batch,
    window: Option<usize>,
) -> Result<BatchTable> {
    let words = BatchTable::words(batch, window);
    let buffer = reuse(work, idle, size_of_val(&*words))?;
    work.write(&buffer, &words)?;
    Ok(BatchTable::new(batch, window, buffer))
}

/// `idle` if it has `bytes`, or else a new buffer.
fn reuse(work: &Work, idle: Option<Buffer>, bytes: usize) -> Result<Buffer> {
    match idle.filter(|idle| idle.bytes() >= bytes) {
        Some(idle) => Ok(idle),
        None => work
            .gpu
            .allocate(work.roomy(bytes), "the activations of a step"),
    }
}

/// Waits for the rows of `view`, and for the bytes of `others`.
fn read(work: Work, view: &View, others: &[(&Buffer, Range<usize>)]) -> Result<(Rows, Vec<u8>)> {
    let mut values = Vec::new();
    let others = work.read(view, others, &mut values, || ())?;
    Ok((Rows::new(view.width, values)?, others))
}

struct GpuActivations {
    backbone: Arc<GpuBackbone>,
    /// Of the rows that it still has.
    tokens: Vec<u32>,
    /// With `streams`, only the current block's input.
    residual: View,
    streams: Option<Streams>,
    /// The one that read the streams last.
    connection: usize,
    /// The last indexer's selection: a list for each row.
    selected: Option<Buffer>,
    ngrams: Option<Rows>,
    /// Room for the blocks' outputs, if they pass norms or go to streams.
    outputs: Option<View>,
    /// The part of it that takes the residual's place.
    diverted: Option<View>,
    table: BatchTable,
    /// For the mixers with a sliding window, if there are any.
    window_table: Option<BatchTable>,
}

impl GpuActivations {
    fn inputs_of(&self, mixer: &LoadedMixer) -> StepInputs<'_> {
        let window_table = mixer.window.and(self.window_table.as_ref());
        StepInputs {
            table: window_table.unwrap_or(&self.table),
            residual: &self.residual,
            ngrams: self.ngrams.as_ref(),
            streams: self.streams.as_ref().map(|it| &it.rows),
            selected: self.selected.as_ref().unwrap_or(&self.table.buffer),
        }
    }

    /// The place that a block adds its output to.
    fn sum(&self) -> Output<'_> {
        self.diverted
            .as_ref()
            .unwrap_or(&self.residual)
            .increased(self.backbone.residual_scale)
    }

    /// A feed-forward block's routes, and its input or else no rows. While they travel, the GPU
    /// adds what its `share` of the experts gives for that input, and the post-reduce term.
    fn read_routes(
        &self,
        block: usize,
        with_input: bool,
        share: Option<&Experts>,
    ) -> Result<(Rows, Routes)> {
        let (block, count) = (&self.backbone.routings[block], self.residual.count());
        let mut work = self.backbone.gpu.work()?;
        let mut routed = block.route(&mut work, &self.residual, &self.tokens)?;
        routed.choose(&mut work, count)?;
        let input = match with_input {
            true => self.residual.normed(&block.norm).to_floats(&mut work)?,
            false => self.residual.slice(0..0),
        };
        let span = 0..count * block.per_row * size_of::<Route>();
        let download = work.download(&input, &[(&routed.routes, span)])?;
        if let Some(experts) = share {
            experts.apply_in_slabs(&mut work, &input, &routed, self.sum())?;
            block.add_post_reduce(&mut work, &mut routed, self.sum())?;
        }
        let mut values = Vec::new();
        let routes = work.receive(download, 0, &mut values, || ())?;
        let routes = Routes::new(block.per_row, bytemuck::pod_collect_to_vec(&routes))?;
        Ok((Rows::new(input.width, values)?, routes))
    }
}

impl Activations for GpuActivations {
    fn receive(&mut self, extras: Extras) -> Result<()> {
        self.ngrams = extras.ngrams;
        match self
            .selected
            .as_ref()
            .filter(|_| !extras.selected.is_empty())
        {
            Some(buffer) => self.backbone.gpu.work()?.write(buffer, &extras.selected),
            None => Ok(()),
        }
    }

    fn selected(&mut self) -> Result<Vec<u32>> {
        let buffer = self.selected.as_ref().expect("some row has had to choose");
        let span = 0..self.tokens.len() * self.backbone.budget * size_of::<u32>();
        let (work, no_rows) = (self.backbone.gpu.work()?, self.residual.slice(0..0));
        Ok(bytemuck::pod_collect_to_vec(
            &read(work, &no_rows, &[(buffer, span)])?.1,
        ))
    }

    fn read_streams(&mut self, connection: usize) -> Result<()> {
        let streams = self.streams.as_ref().expect("the backbone has connections");
        (self.connection, self.residual.rows) = (connection, 0..streams.rows.count());
        let loaded = &self.backbone.connections[connection];
        loaded.read(&mut self.backbone.gpu.work()?, streams, &self.residual)?;
        self.divert()
    }

    fn write_streams(&mut self) -> Result<()> {
        let streams = self.streams.as_ref().expect("the backbone has connections");
        let output = self.diverted.take().expect("the streams were read");
        let loaded = &self.backbone.connections[self.connection];
        loaded.write(&mut self.backbone.gpu.work()?, streams, &output)
    }

    fn mix(&mut self, mixer: usize) -> Result<()> {
        let (mixer, mut work) = (&self.backbone.mixers[mixer], self.backbone.gpu.work()?);
        mixer.apply(&mut work, self.inputs_of(mixer), self.sum())
    }

    fn mixer_output(&mut self, mixer: usize) -> Result<Rows> {
        let (mixer, mut work) = (&self.backbone.mixers[mixer], self.backbone.gpu.work()?);
        let output = work.rows(Scratch::Normed, self.residual.count(), self.residual.width)?;
        mixer.apply(&mut work, self.inputs_of(mixer), output.overwritten())?;
        Ok(read(work, &output, &[])?.0)
    }

    fn keep(&mut self, rows: &[usize]) -> Result<()> {
        self.tokens = rows.iter().map(|&row| self.tokens[row]).collect();
        let all = (self.streams.as_mut()).map_or(&mut self.residual, |it| &mut it.rows);
        let (first, last) = (rows[0], rows[rows.len() - 1]);
        if last - first + 1 == rows.len() {
            *all = all.slice(first..last + 1);
            return Ok(());
        }
        let mut work = self.backbone.gpu.work()?;
        let kept = work.rows(Scratch::Input, rows.len(), all.width)?;
        let mut at = 0;
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            let span = all.slice(run[0]..run[0] + run.len()).span();
            work.copy(&all.buffer, span.clone(), &kept.buffer, at);
            at += span.len();
        }
        work.copy(&kept.buffer, kept.span(), &all.buffer, 0);
        all.rows = kept.rows;
        Ok(())
    }

    fn route(&mut self, block: usize) -> Result<(Rows, Routes)> {
        self.read_routes(block, true, None)
    }

    fn routes(&mut self, block: usize) -> Result<Routes> {
        Ok(self.read_routes(block, false, None)?.1)
    }

    fn add(&mut self, output: &Rows) -> Result<()> {
        let mut work = self.backbone.gpu.work()?;
        let rows = work.upload(Scratch::Input, output.values(), output.width())?;
        add(&mut work, &rows.buffer, None, self.sum())
    }

    fn divert(&mut self) -> Result<()> {
        self.diverted = self
            .outputs
            .as_ref()
            .map(|it| it.slice(0..self.residual.count()));
        Ok(())
    }

    fn normalize_output(&mut self, norm: usize) -> Result<()> {
        self.diverted = None;
        let outputs = self
            .outputs
            .as_ref()
            .expect("the backbone has output norms");
        self.backbone.output_norms[norm].apply(
            &mut self.backbone.gpu.work()?,
            outputs,
            &self.residual,
        )
    }

    fn finish(&mut self) -> Result<Rows> {
        let mut work = self.backbone.gpu.work()?;
        let rows = match &self.backbone.final_norm {
            Some(norm) => self.residual.normed(norm).to_floats(&mut work)?,
            None => (self.streams.as_ref())
                .map_or(&self.residual, |it| &it.rows)
                .clone(),
        };
        Ok(read(work, &rows, &[])?.0)
    }

    fn accelerator(&mut self) -> Option<&mut dyn AcceleratorActivations> {
        Some(self)
    }
}

impl AcceleratorActivations for GpuActivations {
    fn feed_forward(&mut self, block: usize, whole: &dyn ResidentShard) -> Result<()> {
        let (block, experts) = (&self.backbone.routings[block], own::<Experts>(whole));
        let mut work = self.backbone.gpu.work()?;
        for rows in slabs(self.residual.count(), experts.slab(block.per_row)?) {
            let tokens = &self.tokens[rows.clone()];
            let input = &self.residual.slice(rows.clone());
            let view = &self.sum().view.slice(rows);
            block.apply(
                &mut work,
                experts,
                input,
                tokens,
                Output { view, ..self.sum() },
            )?;
        }
        Ok(())
    }

    fn route_and_add(&mut self, block: usize, share: &dyn ResidentShard) -> Result<(Rows, Routes)> {
        self.read_routes(block, true, Some(own(share)))
    }

    fn add_share(&mut self, block: usize, share: Share, routes: &Routes) -> Result<Duration> {
        let (block, gpu) = (&self.backbone.routings[block], &self.backbone.gpu);
        let mut work = gpu.work()?;
        let input = self.residual.normed(&block.norm).to_floats(&mut work)?;
        let mut routed = Routed::written(&mut work, routes.all(), routes.per_row())?;
        let given = (routes.all(), &routed);
        let sending = gpu.apply_share(&mut work, share, &input, given, self.sum())?;
        block.add_post_reduce(&mut work, &mut routed, self.sum())?;
        work.flush().map(|()| sending)
    }

    fn logits(&mut self, head: &dyn ResidentHead) -> Result<Rows> {
        let (head, norm) = (own::<Dense>(head), self.backbone.final_norm.as_ref());
        let mut values = head.recycler.take(self.residual.count() * head.width);
        for rows in slabs(self.residual.count(), head.slab()) {
            let mut work = self.backbone.gpu.work()?;
            let logits = work.rows(Scratch::Output, rows.len(), head.width)?;
            let (start, view) = (rows.start * head.width, &self.residual.slice(rows));
            head.apply(&mut work, Input { view, norm }, logits.overwritten())?;
            work.read_at(&logits, &[], start, &mut values, || ())?;
        }
        head.recycler.rows(head.width, values)
    }
}

impl Drop for GpuActivations {
    fn drop(&mut self) {
        // A step without logits has never been waited for. A failure is kept for the next call.
        _ = self.backbone.gpu.work().and_then(Work::finish);
        let (residual, table) = (self.residual.buffer.clone(), self.table.buffer.clone());
        let outputs = self.outputs.take().map(|it| it.buffer);
        let streams = self.streams.take().map(|it| (it.rows.buffer, it.weights));
        let (streams, stream_weights) = streams.unzip();
        lock(&self.backbone.idle).push(StepBuffers {
            selected: self.selected.take(),
            streams,
            stream_weights,
            residual,
            table,
            window_table: self.window_table.take().map(|it| it.buffer),
            outputs,
        });
    }
}
