//! Measuring a device. Each family is timed on next to no work, which gives its fixed cost, and on
//! much work of one kind, which gives the cost of a byte or an operation.

use std::{ops::Range, sync::Arc, time::Instant};

use super::{
    Measurement,
    samples::{self, HEAD_SIZE, HEADS, HIDDEN, MODEL_HIDDEN},
};
use crate::{
    cost::Cost,
    device::{Activations, Device, ResidentBackbone, Share},
    error::{Error, Result},
    grouped::{Activation, LayerShard, Rows},
    placement::ProviderOperationFamily::{self, *},
    weights::Format,
};

/// Seconds of samples. Products get longer than a scheduler's slices, so that a device which is
/// shared or throttled shows it.
const SHORT_SAMPLING: f64 = 0.01;
const LONG_SAMPLING: f64 = 0.1;

/// A call this many seconds long is mostly work, on any device.
const LONG_CALL: f64 = 0.01;

const MOST_ROWS: usize = 2048;

/// Larger than the device's caches, so that weights come from memory as a model's do.
const SAMPLE_BYTES: [usize; 2] = [96 << 20, 512 << 20];
const SAMPLE_BYTES_PER_THREAD: usize = 32 << 20;
const SOFTWARE_SAMPLE_BYTES: usize = 8 << 20;

/// A device to be measured, and the CPU beside it, which may be the same.
pub(in crate::placement) struct Bench<'a> {
    pub device: &'a Device,
    pub cpu: &'a Device,
    /// Asked between samples. If it says so, the measurement fails.
    pub interrupted: &'a dyn Fn() -> bool,
}

impl Bench<'_> {
    /// The families that work on rows alone.
    pub(in crate::placement) fn rows(&self) -> Result<Vec<Measurement>> {
        let mut backbone = self.device.0.new_backbone();
        backbone.push(&samples::layer()?)?;
        let backbone = Arc::<dyn ResidentBackbone>::from(backbone);
        let begin = |start, count| {
            let (batch, rows) = samples::batch(start, count)?;
            self.timed(|| backbone.clone().begin(&batch, rows))
        };
        type Call<'a> = &'a dyn Fn(&mut dyn Activations, &Rows) -> Result<()>;
        let time = |start, count, call: Call| {
            let (mut step, rows) = (begin(start, count)?.0, Rows::zeros(count, MODEL_HIDDEN));
            self.mean(SHORT_SAMPLING, || {
                Ok(self.timed(|| call(&mut *step, &rows))?.1)
            })
        };
        let row_bytes = (MODEL_HIDDEN * size_of::<f32>()) as f64;
        let by_rows = |seconds: &dyn Fn(usize) -> Result<f64>| {
            let fixed = seconds(1)?;
            let (rows, seconds) = grown(fixed, [32, MOST_ROWS], seconds)?;
            Ok(Cost {
                fixed,
                per_byte: seconds / (rows as f64 * row_bytes),
                per_operation: 0.0,
            })
        };
        let of_call = |call: Call| by_rows(&|rows| time(0, rows, call));
        let adding = of_call(&|step, rows| step.add(rows))?;
        let routing = of_call(&|step, _| step.routes(0).map(drop))?;
        let norming = of_call(&|step, _| step.finish().map(drop))?;

        let attend: Call = &|step, _| step.mix(0);
        let fixed = time(0, 1, attend)?;
        let (rows, prefill) = grown(fixed, [32, MOST_ROWS], |rows| time(0, rows, attend))?;
        let width = (HEADS * HEAD_SIZE) as f64;
        let operations = rows as f64 * width * (2 * rows + 8 * MODEL_HIDDEN) as f64;
        let per_byte = beyond(fixed, time(rows - 1, 1, attend)?) / (4.0 * width * rows as f64);
        let attending = Cost {
            fixed,
            per_byte,
            per_operation: prefill / operations,
        };

        let mut costs = vec![
            (Elementwise, adding),
            (Reduction, norming),
            (Library, attending),
            (Fusion, routing),
        ];
        if self.device.0.accelerator().is_some() {
            const BLOCKS: usize = 16;
            let all = time(0, 1, &|step, _| (0..BLOCKS).try_for_each(|_| step.mix(0)))?;
            let block = beyond(fixed, all) / (BLOCKS - 1) as f64;
            let graph = Cost {
                fixed: beyond(block, fixed),
                per_byte: 0.0,
                per_operation: block,
            };
            let upload = by_rows(&|rows| self.mean(SHORT_SAMPLING, || Ok(begin(0, rows)?.1)))?;
            // Beside the copy, the norm takes no time.
            costs.extend([(Upload, upload), (Download, norming), (Graph, graph)]);
        }
        Ok(costs
            .into_iter()
            .map(|(family, cost)| Measurement {
                family,
                format: None,
                cost,
            })
            .collect())
    }

    /// Products with weights in `format`, and on a GPU the streaming of those from RAM.
    pub(in crate::placement) fn weights(&self, format: Format) -> Result<Vec<Measurement>> {
        let (products, shard) = self.products(format)?;
        let upload = self
            .streaming(&shard)?
            .map(|cost| measured(Upload, format, cost));
        Ok([products].into_iter().chain(upload).collect())
    }

    /// A layer of experts, host to host, in under half a second. Also returns that layer.
    pub(in crate::placement) fn products(
        &self,
        format: Format,
    ) -> Result<(Measurement, LayerShard)> {
        let expert = samples::expert(format)?;
        let [least, most] = SAMPLE_BYTES;
        let bytes = match self.device.0.accelerator() {
            None => (self.cpu.0.threads() * SAMPLE_BYTES_PER_THREAD).clamp(least, most),
            Some(gpu) if gpu.is_software() => SOFTWARE_SAMPLE_BYTES,
            Some(gpu) => most.min((gpu.room() / 3).try_into().unwrap_or(usize::MAX)),
        };
        let experts = (bytes / expert.bytes()).max(2);
        let pieces = (0..experts).map(|index| (index, expert.clone())).collect();
        let shard = LayerShard::new(Activation::swiglu(), HIDDEN, experts + 1, pieces)?;
        let loaded = self.device.0.load_shard(&shard)?;
        let time = |duration, rows, experts: Range<usize>| {
            let (rows, routes) = samples::operands(rows, experts)?;
            self.mean(duration, || {
                let start = Instant::now();
                loaded
                    .partial(&rows, &routes)
                    .map(|_| start.elapsed().as_secs_f64())
            })
        };

        let fixed = time(SHORT_SAMPLING, 1, experts..experts + 1)?;
        let reading = beyond(fixed, time(LONG_SAMPLING, 1, 0..experts)?);
        // What the rows cost by themselves is another family's, and is taken off.
        let routes = experts.min(if self.device.0.accelerator().is_some() {
            32
        } else {
            8
        });
        let further = |rows| {
            Ok(beyond(
                time(SHORT_SAMPLING, rows, 0..1)?,
                time(LONG_SAMPLING, rows, 0..routes)?,
            ))
        };
        let (rows, computing) = grown(0.0, [32, MOST_ROWS], further)?;
        let operations = rows * (routes - 1) * 2 * 3 * expert.up.weight.shape().values();
        let cost = Cost {
            fixed,
            per_byte: reading / shard.bytes() as f64,
            per_operation: computing / operations as f64,
        };
        Ok((measured(MatrixMultiply, format, cost), shard))
    }

    fn streaming(&self, shard: &LayerShard) -> Result<Option<Cost>> {
        let Some(gpu) = self.device.0.accelerator() else {
            return Ok(None);
        };
        let in_ram = self.cpu.0.load_shard(shard)?;
        let streamed = in_ram.in_ram().filter(|weights| gpu.can_stream(*weights));
        let Some(share) = streamed.map(|_| Share {
            resident: None,
            streamed,
        }) else {
            return Ok(None);
        };
        let time = |duration, experts| {
            let (rows, routes) = samples::operands(1, 0..experts)?;
            self.mean(duration, || {
                Ok(self
                    .timed(|| gpu.partial(share, (&rows, &routes), &mut || ()))?
                    .1)
            })
        };
        // In this order, so that all buffers have been made before the short calls.
        let (all, one) = (
            time(LONG_SAMPLING, shard.pieces().len())?,
            time(SHORT_SAMPLING, 1)?,
        );
        let per_byte = beyond(one, all) / shard.bytes() as f64;
        let fixed = beyond(per_byte * shard.pieces()[0].1.bytes() as f64, one);
        Ok(Some(Cost {
            fixed,
            per_byte,
            per_operation: 0.0,
        }))
    }

    /// After a warm-up, the mean of samples for `duration` seconds, without the slowest.
    fn mean(&self, duration: f64, mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
        let busy = || Error::Device {
            device: self.device.name(),
            problem: "it is busy".into(),
        };
        let mut sample = || {
            if (self.interrupted)() {
                Err(busy())
            } else {
                sample()
            }
        };
        sample()?;
        let (start, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < 2 || start.elapsed().as_secs_f64() < duration {
            samples.push(sample()?);
        }
        let slowest = samples.iter().copied().fold(0.0, f64::max);
        Ok((samples.iter().sum::<f64>() - slowest) / (samples.len() - 1) as f64)
    }

    /// Runs `call`, and says how many seconds passed until the device had done it.
    fn timed<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let start = Instant::now();
        let result = call()?;
        self.device
            .0
            .accelerator()
            .map_or(Ok(()), |gpu| gpu.wait())?;
        Ok((result, start.elapsed().as_secs_f64()))
    }
}

fn measured(family: ProviderOperationFamily, format: Format, cost: Cost) -> Measurement {
    Measurement {
        family,
        format: Some(format),
        cost,
    }
}

/// `seconds` less `fixed`, but never so little that noise makes work look free.
fn beyond(fixed: f64, seconds: f64) -> f64 {
    (seconds - fixed).max(seconds / 10.0)
}

/// A size between the two at which a call is long, and its seconds beyond `fixed`. Only two sizes
/// are tried, since a GPU may compile kernels for each.
fn grown(
    fixed: f64,
    [least, most]: [usize; 2],
    seconds: impl Fn(usize) -> Result<f64>,
) -> Result<(usize, f64)> {
    let first = beyond(fixed, seconds(least)?);
    let size = ((least as f64 * LONG_CALL / first) as usize)
        .min(most)
        .next_power_of_two();
    if size <= least {
        Ok((least, first))
    } else {
        Ok((size, beyond(fixed, seconds(size)?)))
    }
}
