//! The weights that stay with the decoder, and a step's way through them.

use std::sync::{Arc, Mutex};

use super::{
    Cpu, Workspace, attention,
    mamba::Recurrence,
    matmul::{Input, Packed, pack},
    norm::normalize,
    pool::lock,
    router,
    simd::add_lines,
    tasks::{Team, reuse},
};
use crate::{
    decoder::Batch,
    device::{Activations, Backend, Trunk},
    error::{Error, Result},
    grouped::{Route, Routes, Rows},
    model::{Block, Model, Norm},
};

/// Page numbers index a table, so they are bounded: at 33 million tokens.
const MAX_PAGES: u32 = 1 << 20;

pub(super) struct CpuTrunk {
    cpu: Cpu,
    model: Arc<Model>,
    /// Each block's [`Block::trunk_linears`].
    matrices: Vec<Vec<Packed>>,
    memories: Mutex<Vec<Memory>>,
}

/// What a block keeps of earlier tokens.
enum Memory {
    Attention(attention::Cache),
    Mamba(Recurrence),
    None,
}

impl CpuTrunk {
    pub(super) fn load(cpu: &Cpu, model: &Arc<Model>) -> Result<Self> {
        let linears = model.blocks.iter().flat_map(Block::trunk_linears);
        let mut packed = pack(linears, cpu.threads())?.into_iter();
        let matrices = |block: &Block| packed.by_ref().take(block.trunk_linears().len()).collect();
        let memory = |block: &Block| match block {
            Block::Attention(block) => Ok(Memory::Attention(attention::Cache::new(block))),
            Block::Mamba(block) => Recurrence::load(block).map(Memory::Mamba),
            Block::FeedForward(_) => Ok(Memory::None),
        };
        Ok(Self {
            cpu: cpu.clone(),
            model: model.clone(),
            matrices: model.blocks.iter().map(matrices).collect(),
            memories: Mutex::new(model.blocks.iter().map(memory).collect::<Result<_>>()?),
        })
    }
}

impl Trunk for CpuTrunk {
    fn begin(self: Arc<Self>, batch: &Batch, residual: Rows) -> Result<Box<dyn Activations>> {
        if let Some(page) = batch
            .spans
            .iter()
            .flat_map(|s| &s.pages)
            .find(|&&p| p >= MAX_PAGES)
        {
            return Err(Error::Input(format!(
                "page {page} is past the limit of {MAX_PAGES}"
            )));
        }
        let (batch, rotations) = (batch.clone(), attention::Rotations::default());
        Ok(Box::new(Stream {
            trunk: self,
            batch,
            residual,
            rotations,
        }))
    }
}

/// One step's residual stream.
struct Stream {
    trunk: Arc<CpuTrunk>,
    batch: Batch,
    residual: Rows,
    rotations: attention::Rotations,
}

impl Stream {
    fn normalize_into(&self, team: &mut Team, norm: &Norm, out: &mut [f32]) {
        let width = self.residual.width();
        team.for_each_row(out, width, |row, out, worker| {
            out.copy_from_slice(&self.residual.values()[row * width..][..width]);
            normalize(worker.core.isa, out, &norm.gain, norm.epsilon);
        });
    }

    fn normalized(&self, team: &mut Team, norm: &Norm) -> Rows {
        let mut rows = Rows::zeros(self.residual.count(), self.residual.width());
        self.normalize_into(team, norm, rows.values_mut());
        rows
    }
}

impl Activations for Stream {
    fn mix(&mut self, index: usize) -> Result<()> {
        let trunk = self.trunk.clone();
        let Workspace {
            team,
            product,
            rows,
            attention,
            mamba,
            ..
        } = &mut *trunk.cpu.workspace();
        let (count, hidden) = (self.residual.count(), self.residual.width());
        let (inputs, output) = trunk.matrices[index].split_at(trunk.matrices[index].len() - 1);
        let mut project = |norm: &Norm| {
            let normalized = reuse(rows, count * hidden);
            self.normalize_into(team, norm, normalized);
            product.compute(team, inputs, Input::new(normalized, hidden));
        };
        let mixed = match (
            &trunk.model.blocks[index],
            &mut lock(&trunk.memories)[index],
        ) {
            (Block::Attention(block), Memory::Attention(cache)) => {
                project(&block.norm);
                let mixed = reuse(rows, count * block.output.weight.columns());
                let mut pass = attention::Pass {
                    block,
                    batch: &self.batch,
                    team,
                    buffers: attention,
                };
                pass.run(product, &mut self.rotations, cache, mixed);
                mixed
            }
            (Block::Mamba(block), Memory::Mamba(recurrence)) => {
                project(&block.norm);
                let mixed = reuse(rows, count * block.output.weight.columns());
                recurrence.run((block, &self.batch), team, mamba, product, mixed);
                mixed
            }
            _ => unreachable!("the decoder mixes only attention and Mamba blocks"),
        };
        product.compute(team, output, Input::new(mixed, mixed.len() / count));
        team.for_each_row(
            self.residual.values_mut(),
            hidden,
            |row, residual, worker| {
                add_lines(
                    worker.core.isa,
                    residual,
                    trunk.model.residual_scale,
                    product.row(0, row),
                );
            },
        );
        Ok(())
    }

    fn keep(&mut self, rows: &[usize]) -> Result<()> {
        let width = self.residual.width();
        let kept = rows
            .iter()
            .flat_map(|row| &self.residual.values()[row * width..][..width]);
        self.residual = Rows::new(width, kept.copied().collect())?;
        Ok(())
    }

    fn route(&mut self, index: usize) -> Result<(Rows, Routes)> {
        let Block::FeedForward(block) = &self.trunk.model.blocks[index] else {
            unreachable!("the decoder routes only feed-forward blocks");
        };
        let Workspace { team, product, .. } = &mut *self.trunk.cpu.workspace();
        let rows = self.normalized(team, &block.norm);
        let Some(router) = &block.router else {
            return Ok((rows, Routes::dense(self.residual.count())));
        };
        let (scores, per_row) = (&self.trunk.matrices[index], block.routes_per_row());
        product.compute(team, scores, Input::new(rows.values(), rows.width()));
        let mut routes = vec![
            Route {
                expert: 0,
                weight: 0.0
            };
            rows.count() * per_row
        ];
        team.for_each_row(&mut routes, per_row, |row, routes, worker| {
            let logits = reuse(&mut worker.lines, scores[0].strips());
            logits
                .iter_mut()
                .zip(product.row(0, row))
                .for_each(|(to, line)| *to = *line);
            router::choose(worker.core.isa, router, logits, routes);
        });
        Ok((rows, Routes::new(per_row, routes)?))
    }

    fn add(&mut self, output: &Rows) -> Result<()> {
        let (team, width) = (&mut self.trunk.cpu.workspace().team, output.width());
        let scale = self.trunk.model.residual_scale;
        team.for_each_row(self.residual.values_mut(), width, |row, residual, _| {
            let output = &output.values()[row * width..];
            residual
                .iter_mut()
                .zip(output)
                .for_each(|(sum, output)| *sum += scale * output);
        });
        Ok(())
    }

    fn final_rows(&mut self) -> Result<Rows> {
        Ok(self.normalized(
            &mut self.trunk.cpu.workspace().team,
            &self.trunk.model.final_norm,
        ))
    }
}
