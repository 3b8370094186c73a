//! Experts that stay in RAM and pass through the GPU, a bank at a time.
//!
//! The CPU's threads copy them, in the CPU's own layout, into one of a few staging buffers. While
//! they fill the next, the GPU fetches the last, rearranges it and computes.

use std::time::{Duration, Instant};

use super::{
    Experts,
    bank::{Bank, MAX_ROWS, Outline, banked_bytes, table_bytes},
    unstrip::{Job, MAX_JOBS, Moves},
};
use crate::{
    device::{CopyTask, InRam, Strips},
    error::Result,
    footprint::{STAGING_BUFFERS, Streaming},
    gpu::{
        kernels::CHUNK,
        runtime::{Buffer, Gpu, Mapped, Scratch, Work},
    },
    grouped::Route,
};

/// A staging buffer starts with its jobs.
const HEADER: usize = MAX_JOBS * size_of::<Job>();

/// Bytes that one thread copies at a time.
const COPY_BYTES: usize = 256 << 10;

const PURPOSE: &str = "streaming weights";

type Matrices<'a> = [Option<Strips<'a>>; 3];

fn sizes(gpu: &Gpu, experts: &[Matrices]) -> Option<Streaming> {
    let shapes = experts
        .iter()
        .map(|matrices| matrices.iter().flatten().map(|it| it.shape));
    let sizes = Streaming::new(gpu.memory.budget(), shapes.clone())?;
    let fits = sizes.bank as usize <= gpu.abilities.binding;
    (fits && shapes.flatten().all(|shape| shape.rows <= MAX_ROWS)).then_some(sizes)
}

pub(in crate::gpu) fn can_stream(gpu: &Gpu, weights: &dyn InRam) -> bool {
    sizes(gpu, &weights.matrices()).is_some()
}

/// Sends the experts that `routes` name, and has each bank of them `applied` before the next
/// replaces it. Says how long the sending took.
pub(super) fn stream(
    gpu: &Gpu,
    work: &mut Work,
    weights: &dyn InRam,
    routes: &[Route],
    mut applied: impl FnMut(&mut Work, &Experts) -> Result<()>,
) -> Result<Duration> {
    let experts = weights.matrices();
    let sizes = sizes(gpu, &experts).expect("only weights that can stream are streamed");
    let mut sending = Duration::ZERO;
    for group in groups(&experts, routes, sizes) {
        let began = Instant::now();
        let bank = Sender {
            work,
            weights,
            sizes,
        }
        .send(group.as_flattened())?;
        sending += began.elapsed();
        let hidden = group
            .iter()
            .find_map(|[.., down]| *down)
            .map_or(0, |down| down.shape.rows);
        applied(
            work,
            &Experts::new(gpu, weights.activation(), [hidden, group.len()], vec![bank]),
        )?;
    }
    Ok(sending)
}

/// The routed ones of `experts`, as the tables of as few banks as hold them.
fn groups<'a>(
    experts: &[Matrices<'a>],
    routes: &[Route],
    sizes: Streaming,
) -> Vec<Vec<Matrices<'a>>> {
    let mut routed = vec![false; experts.len()];
    routes
        .iter()
        .for_each(|route| routed[route.expert as usize] = true);
    let (mut groups, mut room) = (Vec::new(), [0; 2]);
    for (expert, matrices) in experts
        .iter()
        .enumerate()
        .filter(|(expert, _)| routed[*expert])
    {
        let shapes = matrices.iter().flatten().map(|matrix| matrix.shape);
        let bytes: usize = shapes.clone().map(banked_bytes).sum();
        let terms: usize = shapes
            .map(|shape| Streaming::term_bytes(shape) as usize)
            .sum();
        if bytes > room[0] || terms > room[1] {
            groups.push(vec![[None; 3]; experts.len()]);
            room = [
                sizes.bank as usize - table_bytes(3 * experts.len()),
                sizes.terms as usize,
            ];
        }
        room = [room[0] - bytes, room[1] - terms];
        groups
            .last_mut()
            .into_iter()
            .for_each(|group| group[expert] = *matrices);
    }
    groups
}

/// Some whole strips of a matrix, and the job that rearranges them.
struct Run<'a> {
    strips: Strips<'a>,
    job: Job,
}

struct Sender<'a, 'w> {
    work: &'a mut Work<'w>,
    weights: &'a dyn InRam,
    sizes: Streaming,
}

impl Sender<'_, '_> {
    fn send(&mut self, matrices: &[Option<Strips>]) -> Result<Bank> {
        let outline = Outline::new(matrices.iter().map(|it| it.map(|it| (it.shape, it.bias))));
        let weights = self
            .work
            .scratch(Scratch::StreamedWeights, self.sizes.bank as usize)?;
        let terms = self
            .work
            .scratch(Scratch::StreamedTerms, self.sizes.terms as usize)?;
        self.work.write(&terms, &outline.terms)?;
        let bank = outline.into_bank(weights, terms);
        self.work.write(&bank.weights, &bank.table)?;

        let (mut runs, mut filled) = (Vec::new(), HEADER);
        for (entry, matrix) in matrices.iter().enumerate() {
            let Some(mut rest) = *matrix else { continue };
            let count = rest.shape.rows.div_ceil(CHUNK);
            let (strip, mut to) = (rest.bytes.len() / count, bank.start(entry));
            while !rest.bytes.is_empty() {
                if filled + strip > self.staging_bytes() || runs.len() == MAX_JOBS {
                    self.ship(std::mem::take(&mut runs), &bank)?;
                    filled = HEADER;
                }
                let taken = rest.bytes.len().min(self.staging_bytes() - filled) / strip;
                let (bytes, later) = rest.bytes.split_at(taken * strip);
                let job = Job::new(rest.shape, taken, filled, to);
                runs.push(Run {
                    strips: Strips { bytes, ..rest },
                    job,
                });
                (rest.bytes, filled) = (later, filled + bytes.len());
                to += taken * banked_bytes(rest.shape) / count;
            }
        }
        self.ship(runs, &bank)?;
        let (variant, grid) = bank.measuring();
        self.work
            .dispatch(variant, &[&bank.weights, &bank.row_terms], &(), grid)?;
        Ok(bank)
    }

    fn staging_bytes(&self) -> usize {
        HEADER + self.sizes.staging as usize
    }

    /// Takes one staging buffer's worth of `runs` into `bank`.
    fn ship(&mut self, runs: Vec<Run>, bank: &Bank) -> Result<()> {
        let jobs: Vec<_> = runs.iter().map(|run| run.job).collect();
        let bytes = HEADER + runs.iter().map(|run| run.strips.bytes.len()).sum::<usize>();
        let staging = self.next_staging()?;
        let unwritable = |cause| {
            self.work
                .gpu
                .error(format!("weights cannot be sent: {cause}"))
        };
        let mut view = staging
            .get_mapped_range_mut(..bytes as u64)
            .map_err(unwritable)?;
        let (mut header, mut rest) = view.slice(..).split_at(HEADER);
        header
            .slice(..size_of_val(&*jobs))
            .copy_from_slice(bytemuck::cast_slice(&jobs));
        let parts = runs
            .iter()
            .flat_map(|run| run.strips.bytes.chunks(COPY_BYTES));
        let tasks = parts.filter_map(|from| {
            let mut to = rest.split_off(..from.len())?;
            Some(Box::new(move || to.copy_from_slice(from)) as CopyTask)
        });
        self.weights.share_out(tasks.collect());
        drop(view);
        staging.unmap();

        let arrived = self.work.scratch(Scratch::Strips, self.staging_bytes())?;
        self.work.copy(&staging, 0..bytes, &arrived, 0);
        let mut formats: Vec<_> = runs.iter().map(|run| run.strips).collect();
        formats.sort_by_key(|strips| strips.shape.format);
        formats.dedup_by_key(|strips| strips.shape.format);
        for Strips { shape, packer, .. } in formats {
            Moves::of(self.work, shape.format, packer)?.apply(
                self.work,
                &arrived,
                &jobs,
                &bank.weights,
            )?;
        }
        self.work.flush()?;
        self.work.recorder.streamer.staging.push_back(map(staging));
        self.work.gpu.tick();
        Ok(())
    }

    /// A mapped staging buffer: a new one, or the oldest once the GPU has emptied it.
    fn next_staging(&mut self) -> Result<Buffer> {
        let (gpu, bytes) = (self.work.gpu, self.staging_bytes());
        let ring = &mut self.work.recorder.streamer.staging;
        let oldest = (ring.len() == STAGING_BUFFERS)
            .then(|| ring.pop_front())
            .flatten();
        let (buffer, mapped) = match oldest.filter(|(buffer, _)| buffer.bytes() >= bytes) {
            Some(oldest) => oldest,
            None => map(gpu.allocate_writable(bytes, PURPOSE)?),
        };
        match gpu.wait_for(&mapped, true)? {
            Ok(()) => Ok(buffer),
            Err(cause) => Err(gpu.error(format!("weights cannot be sent: {cause}"))),
        }
    }
}

fn map(buffer: Buffer) -> (Buffer, Mapped) {
    let mapped = Mapped::default();
    let signal = mapped.clone();
    buffer.map_async(wgpu::MapMode::Write, .., move |result| {
        _ = signal.set(result)
    });
    (buffer, mapped)
}
