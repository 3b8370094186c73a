//! The grouped operations.
//!
//! Routes are sorted by expert, so that each expert's weights meet all their rows at once. Threads
//! first share the strips of the gate and up matrices, then the columns of the output. Each column
//! is summed in order of expert by one thread, so the bits do not depend on the threads.

use std::ops::Range;

use super::{
    Cpu, Workspace,
    activation::activate,
    matmul::{Input, Packed, SLAB_ROWS, Slabs, pack},
    simd::{LINE, Line, vectorized},
    tasks::{Team, even_parts, reuse, take},
};
use crate::{
    device::ResidentParcel,
    error::Result,
    grouped::{Activation, Parcel, Routes, Rows},
};

/// Lines of intermediate values that are kept at once, so that they stay in the shared cache.
const WAVE_LINES: usize = 1 << 15;

pub(super) struct Experts {
    cpu: Cpu,
    activation: Activation,
    /// For each expert of the layer, the piece of it that is here.
    pieces: Vec<Option<Piece>>,
}

struct Piece {
    gate: Option<Packed>,
    up: Packed,
    down: Packed,
}

/// A row that goes to some expert.
#[derive(Clone, Copy, Default)]
struct Visit {
    row: usize,
    weight: f32,
}

/// One slab of the visits to one expert.
struct Group {
    expert: usize,
    visits: Range<usize>,
    /// Where its intermediate values lie among those of its form.
    lines: Range<usize>,
}

#[derive(Default)]
pub(super) struct Buffers {
    /// Where each expert's visits end.
    ends: Vec<usize>,
    visits: Vec<Visit>,
    /// The groups that are computed together.
    wave: Vec<Group>,
    intermediate: Slabs,
    /// The output: the first line of every row, then the second, and so on.
    sums: Vec<Line>,
}

impl Experts {
    pub(super) fn load(cpu: &Cpu, parcel: &Parcel) -> Result<Self> {
        let groups = parcel.pieces().iter().flat_map(|(_, piece)| {
            [piece.gate.iter().chain([&piece.up]).collect(), vec![&piece.down]]
        });
        let mut packed = pack(&groups.collect::<Vec<_>>(), cpu.threads())?.into_iter();
        let mut next = || packed.next().expect("every matrix was packed");
        let mut pieces: Vec<_> = (0..parcel.layer_experts()).map(|_| None).collect();
        for (expert, piece) in parcel.pieces() {
            let gate = piece.gate.as_ref().map(|_| next());
            pieces[*expert] = Some(Piece { gate, up: next(), down: next() });
        }
        Ok(Self { cpu: cpu.clone(), activation: parcel.activation(), pieces })
    }

    fn piece(&self, group: &Group) -> &Piece {
        self.pieces[group.expert].as_ref().expect("only experts that are here have groups")
    }

    /// Computes the intermediate values of the wave, which has so many `lines` of each form.
    fn up(&self, team: &mut Team, buffers: &mut Buffers, x: Input<'_>, lines: [usize; 2]) {
        let Buffers { visits, wave, intermediate, .. } = buffers;
        let mut writer = intermediate.writer(lines);
        let strips = wave.iter().map(|group| self.piece(group).up.strips());
        let tasks = team.cut(strips).map(|(group, strips)| {
            let (piece, visits) = (self.piece(&wave[group]), &visits[wave[group].visits.clone()]);
            (piece, visits, writer(piece.down.form(), strips.len() * visits.len()), strips)
        });
        team.for_each(tasks, |(Piece { gate, up, .. }, visits, mut out, strips), worker| {
            let (isa, rows) = (worker.isa, visits.len());
            for matrix in gate.iter().chain([up]) {
                worker.input.gather(isa, x, visits.iter().map(|visit| visit.row), matrix.form());
            }
            let (gates, ups) = reuse(&mut worker.lines, 2 * rows).split_at_mut(rows);
            for (done, strip) in strips.enumerate() {
                if let Some(gate) = gate {
                    gate.multiply(isa, strip, worker.input.slab(gate.form()), gates);
                }
                up.multiply(isa, strip, worker.input.slab(up.form()), ups);
                activate(isa, self.activation, [gates, ups], &mut out, done * rows);
                worker.progress.tick();
            }
        });
    }

    /// Adds the wave's weighted outputs to the sums of `rows` rows of `strips` lines.
    fn down(&self, team: &mut Team, buffers: &mut Buffers, rows: usize, strips: usize) {
        let Buffers { visits, wave, intermediate, sums, .. } = buffers;
        let mut sums = &mut sums[..];
        let tasks = team.cut([strips].into_iter());
        let tasks = tasks.map(|(_, strips)| (take(&mut sums, strips.len() * rows), strips));
        team.for_each(tasks, |(sums, strips), worker| {
            for group in wave.iter() {
                let (down, visits) = (&self.piece(group).down, &visits[group.visits.clone()]);
                let x = intermediate.get(down.form(), group.lines.clone());
                let out = reuse(&mut worker.lines, visits.len());
                for (strip, sums) in strips.clone().zip(sums.chunks_mut(rows)) {
                    down.multiply(worker.isa, strip, x, out);
                    vectorized!(worker.isa, |simd| for (visit, out) in visits.iter().zip(&*out) {
                        sums[visit.row].add_scaled(simd, visit.weight, out);
                    });
                    worker.progress.tick();
                }
            }
        });
    }
}

impl ResidentParcel for Experts {
    fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Rows> {
        let Workspace { team, experts: buffers, .. } = &mut *self.cpu.workspace();
        let (count, width, strips) = (rows.count(), rows.width(), rows.width().div_ceil(LINE));
        let x = Input::new(rows.values(), width);
        buffers.sort(routes, self.pieces.len());
        buffers.wave.clear();
        reuse(&mut buffers.sums, count * strips).fill(Line::ZERO);

        let mut run_wave = |buffers: &mut Buffers, lines| {
            self.up(team, buffers, x, lines);
            self.down(team, buffers, count, strips);
            buffers.wave.clear();
        };
        let mut lines = [0; 2];
        for (expert, piece) in self.pieces.iter().enumerate() {
            let Some(Piece { up, down, .. }) = piece else { continue };
            for visits in even_parts(buffers.visits_to(expert), SLAB_ROWS) {
                let used = &mut lines[down.form() as usize];
                let start = std::mem::replace(used, *used + visits.len() * up.strips());
                buffers.wave.push(Group { expert, visits, lines: start..*used });
                if *used >= WAVE_LINES {
                    run_wave(buffers, std::mem::take(&mut lines));
                }
            }
        }
        if !buffers.wave.is_empty() {
            run_wave(buffers, lines);
        }

        let mut out = Rows::zeros(count, width);
        team.for_each_row(out.values_mut(), width, |row, out, _| {
            for (strip, out) in out.chunks_mut(LINE).enumerate() {
                buffers.sums[strip * count + row].copy_to(out);
            }
        });
        Ok(out)
    }
}

impl Buffers {
    /// A counting sort of the routes by expert.
    fn sort(&mut self, routes: &Routes, experts: usize) {
        let ends = reuse(&mut self.ends, experts);
        ends.fill(0);
        routes.all().iter().for_each(|route| ends[route.expert as usize] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let visits = reuse(&mut self.visits, routes.all().len());
        for (row, routes) in routes.iter().enumerate() {
            for route in routes {
                let end = &mut ends[route.expert as usize];
                visits[*end] = Visit { row, weight: route.weight };
                *end += 1;
            }
        }
    }

    fn visits_to(&self, expert: usize) -> Range<usize> {
        expert.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[expert]
    }
}
