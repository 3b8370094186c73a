//! Moving rows between the host and the GPU.

use std::{num::NonZero, ops::Range, panic::resume_unwind, sync::LazyLock, thread};

use bytemuck::Pod;

use super::{
    memory::Buffer,
    view::View,
    work::{Scratch, Work},
};
use crate::{error::Result, sync::lock};

/// The fewest bytes that repay starting a thread. One core copies several times more slowly than
/// the bus does.
const SHARE: usize = 3 << 19;

/// Threads that loading, copying or encoding may take: half of the cores, up to eight.
pub(in crate::gpu) static HELPERS: LazyLock<usize> =
    LazyLock::new(|| (thread::available_parallelism().map_or(1, NonZero::get) / 2).clamp(1, 8));

/// How many of `rows` rows, `bytes` in all, one thread copies.
fn share(rows: usize, bytes: usize) -> usize {
    rows.div_ceil((bytes / SHARE).clamp(1, *HELPERS)).max(1)
}

/// Runs `task` on all of `shares` at once, the first on this thread.
pub(in crate::gpu) fn share_out<T: Send>(
    mut shares: impl Iterator<Item = T>,
    task: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let own = shares.next();
    thread::scope(|scope| {
        let helpers: Vec<_> = shares.map(|share| scope.spawn(|| task(share))).collect();
        let joined = helpers
            .into_iter()
            .map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        joined.fold(own.map_or(Ok(()), &task), Result::and)
    })
}

/// Rows, and then other bytes, on their way to the host.
pub(in crate::gpu) struct Download {
    view: View,
    readable: Buffer,
    bytes: usize,
}

impl Work<'_> {
    /// Writes to the start of `buffer`, after all that has been recorded.
    pub(in crate::gpu) fn write<T: Pod>(&mut self, buffer: &Buffer, values: &[T]) -> Result<()> {
        self.flush()?;
        self.gpu
            .queue
            .write_buffer(buffer, 0, bytemuck::cast_slice(values));
        Ok(())
    }

    /// Fills `view`, which has at least one row, with `values` and their padding.
    pub(in crate::gpu) fn write_rows(&mut self, view: &View, values: &[f32]) -> Result<()> {
        self.flush()?;
        let (span, width) = (view.span(), view.width);
        let staged = NonZero::new(span.len() as u64).and_then(|bytes| {
            self.gpu
                .queue
                .write_buffer_with(&view.buffer, span.start as u64, bytes)
        });
        let Some(mut staged) = staged else {
            return self.gpu.check();
        };
        let (row_bytes, mut rest) = (span.len() / view.count(), staged.slice(..));
        let shares = values.chunks(share(view.count(), span.len()) * width);
        let shares = shares
            .filter_map(|from| Some((rest.split_off(..from.len() / width * row_bytes)?, from)));
        share_out(shares, |(mut to, from)| {
            for (index, row) in from.chunks(width).enumerate() {
                let to = to.slice(index * row_bytes..(index + 1) * row_bytes);
                let (mut to, mut padding) = to.split_at(size_of_val(row));
                to.copy_from_slice(bytemuck::cast_slice(row));
                padding.fill(0);
            }
            Ok(())
        })
    }

    /// Rows of `width` in a temporary.
    pub(in crate::gpu) fn upload(
        &mut self,
        which: Scratch,
        values: &[f32],
        width: usize,
    ) -> Result<View> {
        let view = self.rows(which, values.len() / width, width)?;
        self.write_rows(&view, values)?;
        Ok(view)
    }

    /// Submits all that has been recorded, lets go of the device, and waits. Appends the rows of
    /// `view` to `values`, and returns the bytes of `others`, one after another. `meanwhile` is
    /// called while the GPU works.
    pub(in crate::gpu) fn read(
        self,
        view: &View,
        others: &[(&Buffer, Range<usize>)],
        values: &mut Vec<f32>,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<u8>> {
        self.read_at(view, others, values.len(), values, meanwhile)
    }

    /// As [`Work::read`], but the rows go to `values` from `start` on, over any that are there.
    pub(in crate::gpu) fn read_at(
        mut self,
        view: &View,
        others: &[(&Buffer, Range<usize>)],
        start: usize,
        values: &mut Vec<f32>,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<u8>> {
        let download = self.download(view, others)?;
        self.receive(download, start, values, meanwhile)
    }

    /// The first half of [`Work::read_at`]. What is recorded after it is not waited for.
    pub(in crate::gpu) fn download(
        &mut self,
        view: &View,
        others: &[(&Buffer, Range<usize>)],
    ) -> Result<Download> {
        let span = view.span();
        let bytes = span.len() + others.iter().map(|(_, span)| span.len()).sum::<usize>();
        let idle = lock(&self.gpu.readable).pop();
        let readable = match idle {
            Some(buffer) if buffer.bytes() >= bytes => buffer,
            _ => (self.gpu).allocate_readable(bytes.next_multiple_of(1 << 16))?,
        };
        let mut at = 0;
        for (buffer, span) in [(&view.buffer, span)].iter().chain(others) {
            if !span.is_empty() {
                self.copy(buffer, span.clone(), &readable, at);
            }
            at += span.len();
        }
        self.flush()?;
        Ok(Download {
            view: view.clone(),
            readable,
            bytes,
        })
    }

    /// The second half.
    pub(in crate::gpu) fn receive(
        self,
        download: Download,
        start: usize,
        values: &mut Vec<f32>,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<u8>> {
        let Download {
            view,
            readable,
            bytes,
        } = download;
        let (gpu, span, width) = (self.gpu, view.span(), view.width);
        self.finish()?;

        // Touching fresh pages and starting threads are slow, so they are done while the GPU works.
        let mapping = gpu.map(&readable, bytes);
        meanwhile();
        let end = start + view.count() * width;
        values.resize(end.max(values.len()), 0.0);
        let share = share(view.count(), span.len());
        let row_bytes = view.slice(0..1).span().len();
        share_out(
            values[start..end].chunks_mut(share * width).enumerate(),
            |(index, to)| {
                let start = index * share * row_bytes;
                let from = mapping.wait(start..start + to.len() / width * row_bytes)?;
                for (to, from) in to.chunks_mut(width).zip(from.chunks(row_bytes)) {
                    to.copy_from_slice(&bytemuck::cast_slice(from)[..width]);
                }
                Ok(())
            },
        )?;
        let others = if bytes > span.len() {
            mapping.wait(span.len()..bytes)?.to_vec()
        } else {
            Vec::new()
        };
        readable.unmap();
        lock(&gpu.readable).push(readable);
        Ok(others)
    }
}
