//! The grouped operations.
//!
//! Routes are sorted by expert, so that each expert's weights meet all their rows at once. Threads
//! share the strips of the gate and up matrices, then those of the down matrices, then the rows.
//! Each row is summed in order of expert by one thread, so the bits do not depend on the threads.

use std::ops::Range;

use super::{
    Cpu, Workspace,
    activation::activate,
    matmul::{ByForm, Input, Packed, SLAB_ROWS, Slabs, pack},
    simd::{Line, add_lines},
    tasks::{Team, Worker, even_parts, reuse, take},
};
use crate::{
    device::{Backend, CopyTask, InRam, ResidentShard, Strips},
    error::Result,
    grouped::{Activation, LayerShard, Routes, Rows},
};

/// Lines of intermediate values and outputs that are kept at once, so that they stay in the shared cache.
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
    intermediate: Range<usize>,
    /// Where its outputs start.
    outputs: usize,
}

#[derive(Default)]
pub(super) struct Buffers {
    /// Where each expert's visits end.
    ends: Vec<usize>,
    visits: Vec<Visit>,
    wave: Wave,
    intermediate: Slabs,
    /// A slab for each group.
    outputs: Vec<Line>,
}

/// Groups that are computed together, and the lines that they need.
#[derive(Default)]
struct Wave {
    groups: Vec<Group>,
    intermediate: ByForm<usize>,
    outputs: usize,
}

impl Wave {
    fn push(&mut self, expert: usize, Piece { up, down, .. }: &Piece, visits: Range<usize>) {
        let (used, rows) = (&mut self.intermediate[down.form() as usize], visits.len());
        let intermediate = *used..*used + rows * up.strips();
        *used = intermediate.end;
        self.groups.push(Group {
            expert,
            visits,
            intermediate,
            outputs: self.outputs,
        });
        self.outputs += rows * down.strips();
    }

    fn is_full(&self) -> bool {
        self.intermediate.iter().sum::<usize>() + self.outputs >= WAVE_LINES
    }

    fn clear(&mut self) {
        self.groups.clear();
        (self.intermediate, self.outputs) = (ByForm::default(), 0);
    }
}

impl Experts {
    pub(super) fn load(cpu: &Cpu, shard: &LayerShard) -> Result<Self> {
        let linears: Vec<_> = shard
            .pieces()
            .iter()
            .flat_map(|(_, piece)| piece.linears())
            .collect();
        let mut packed = pack(linears.into_iter(), cpu.threads())?.into_iter();
        let mut next = || packed.next().expect("every matrix was packed");
        let mut pieces: Vec<_> = (0..shard.layer_experts()).map(|_| None).collect();
        for (expert, piece) in shard.pieces() {
            let gate = piece.gate.as_ref().map(|_| next());
            pieces[*expert] = Some(Piece {
                gate,
                up: next(),
                down: next(),
            });
        }
        Ok(Self {
            cpu: cpu.clone(),
            activation: shard.activation(),
            pieces,
        })
    }

    fn piece(&self, group: &Group) -> &Piece {
        self.pieces[group.expert]
            .as_ref()
            .expect("only experts that are here have groups")
    }

    /// Computes the wave's intermediate values.
    fn up(&self, team: &mut Team, buffers: &mut Buffers, x: Input<'_>) {
        let Buffers {
            visits,
            wave,
            intermediate,
            ..
        } = buffers;
        let mut writer = intermediate.writer(wave.intermediate);
        let strips = wave
            .groups
            .iter()
            .map(|group| self.piece(group).up.strips());
        let tasks = team.cut(strips).map(|(group, strips)| {
            let group = &wave.groups[group];
            let (piece, visits) = (self.piece(group), &visits[group.visits.clone()]);
            (
                piece,
                visits,
                writer(piece.down.form(), strips.len() * visits.len()),
                strips,
            )
        });
        team.for_each(
            tasks,
            |(Piece { gate, up, .. }, visits, mut out, strips), worker| {
                let (Worker { core, input, lines }, rows) = (worker, visits.len());
                for matrix in gate.iter().chain([up]) {
                    input.gather(
                        core.isa,
                        x,
                        visits.iter().map(|visit| visit.row),
                        matrix.form(),
                    );
                }
                for part in even_parts(strips.clone(), SLAB_ROWS / rows) {
                    let length = part.len() * rows;
                    let (gates, ups) = reuse(lines, 2 * length).split_at_mut(length);
                    if let Some(gate) = gate {
                        gate.multiply(core, part.clone(), input.slab(gate.form()), gates);
                    }
                    up.multiply(core, part.clone(), input.slab(up.form()), ups);
                    let first = (part.start - strips.start) * rows;
                    activate(core.isa, self.activation, (gates, ups), &mut out, first);
                }
            },
        );
    }

    /// Computes the wave's outputs.
    fn down(&self, team: &mut Team, buffers: &mut Buffers) {
        let Buffers {
            wave,
            intermediate,
            outputs,
            ..
        } = buffers;
        let mut outputs = reuse(outputs, wave.outputs);
        let strips = wave
            .groups
            .iter()
            .map(|group| self.piece(group).down.strips());
        let tasks = team.cut(strips).map(|(group, strips)| {
            let group = &wave.groups[group];
            (
                group,
                take(&mut outputs, strips.len() * group.visits.len()),
                strips,
            )
        });
        team.for_each(tasks, |(group, out, strips), worker| {
            let down = &self.piece(group).down;
            let x = intermediate.get(down.form(), group.intermediate.clone());
            down.multiply(&worker.core, strips, x, out);
        });
    }
}

impl ResidentShard for Experts {
    fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Rows> {
        let Workspace {
            team,
            experts: buffers,
            ..
        } = &mut *self.cpu.workspace();
        let x = Input::new(rows.values(), rows.width());
        let mut sums = Rows::zeros(rows.count(), rows.width());
        let mut run_wave = |buffers: &mut Buffers| {
            self.up(team, buffers, x);
            self.down(team, buffers);
            buffers.add_outputs(team, &mut sums);
            buffers.wave.clear();
        };
        buffers.sort(routes, self.pieces.len());
        buffers.wave.clear();
        for (expert, piece) in self.pieces.iter().enumerate() {
            for visits in even_parts(buffers.visits_to(expert), SLAB_ROWS) {
                let Some(piece) = piece else { break };
                if buffers.wave.is_full() {
                    run_wave(buffers);
                }
                buffers.wave.push(expert, piece, visits);
            }
        }
        run_wave(buffers);
        Ok(sums)
    }

    fn in_ram(&self) -> Option<&dyn InRam> {
        Some(self)
    }
}

impl InRam for Experts {
    fn activation(&self) -> Activation {
        self.activation
    }

    fn matrices(&self) -> Vec<[Option<Strips<'_>>; 3]> {
        let matrices = self.pieces.iter().map(|piece| match piece {
            Some(Piece { gate, up, down }) => [gate.as_ref(), Some(up), Some(down)],
            None => [None; 3],
        });
        matrices
            .map(|matrices| matrices.map(|matrix| matrix.map(Packed::lend)))
            .collect()
    }

    fn share_out(&self, tasks: Vec<CopyTask>) {
        self.cpu
            .workspace()
            .team
            .for_each(tasks.into_iter(), |task, _| task());
    }
}

impl Buffers {
    /// A counting sort of the routes by expert.
    fn sort(&mut self, routes: &Routes, experts: usize) {
        let ends = reuse(&mut self.ends, experts);
        ends.fill(0);
        routes
            .all()
            .iter()
            .for_each(|route| ends[route.expert as usize] += 1);
        ends.iter_mut()
            .fold(0, |start, count| start + std::mem::replace(count, start));
        let visits = reuse(&mut self.visits, routes.all().len());
        for (row, routes) in routes.iter().enumerate() {
            for route in routes {
                let end = &mut ends[route.expert as usize];
                visits[*end] = Visit {
                    row,
                    weight: route.weight,
                };
                *end += 1;
            }
        }
    }

    /// Adds the wave's outputs, weighted, to the rows that they came from.
    fn add_outputs(&self, team: &mut Team, sums: &mut Rows) {
        let width = sums.width();
        team.for_each_row(sums.values_mut(), width, |row, sums, worker| {
            for group in &self.wave.groups {
                let visits = &self.visits[group.visits.clone()];
                let first = visits.partition_point(|visit| visit.row < row);
                for place in (first..visits.len()).take_while(|&place| visits[place].row == row) {
                    let lines = self.outputs[group.outputs + place..]
                        .iter()
                        .step_by(visits.len());
                    add_lines(worker.core.isa, sums, visits[place].weight, lines);
                }
            }
        });
    }

    fn visits_to(&self, expert: usize) -> Range<usize> {
        expert.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[expert]
    }
}
