//! The weights that stay with the decoder, and a step's way through them.

use std::sync::{Arc, Mutex};

use super::{
    Cpu, Workspace,
    matmul::{Input, Packed, Product, pack},
    mixers::{self, CpuMixer, MixerPass, Scratch},
    norm::normalize,
    router,
    simd::add_lines,
    streams::{LoadedConnection, Streams},
    tasks::{Team, reuse},
};
use crate::{
    device::{Activations, Backend, ResidentBackbone},
    error::Result,
    grouped::{Route, Routes, Rows},
    model::{Backbone, Batch, Branch, Extras, Mixer, Norm, OutputNorm, Routing},
    sync::lock,
};

pub(super) struct CpuBackbone {
    cpu: Cpu,
    mixers: Vec<LoadedMixer>,
    routings: Vec<LoadedRouting>,
    output_norms: Vec<OutputNorm>,
    connections: Vec<LoadedConnection>,
    residual_scale: f32,
    final_norm: Option<Norm>,
}

struct LoadedMixer {
    norm: Norm,
    /// Whether its input is the rows of the n-gram table.
    takes_ngrams: bool,
    projections: Vec<Packed>,
    core: Mutex<Box<dyn CpuMixer>>,
    /// The width of the output matrix's input.
    mixed_width: usize,
    /// One matrix or none.
    output: Vec<Packed>,
}

struct LoadedRouting {
    routing: Routing,
    /// Its [`Routing::products`].
    matrices: Vec<Packed>,
}

impl CpuBackbone {
    pub(super) fn new(cpu: &Cpu) -> Self {
        Self {
            cpu: cpu.clone(),
            mixers: Vec::new(),
            routings: Vec::new(),
            output_norms: Vec::new(),
            connections: Vec::new(),
            residual_scale: 1.0,
            final_norm: None,
        }
    }
}

impl ResidentBackbone for CpuBackbone {
    fn push(&mut self, layer: &Backbone) -> Result<()> {
        let cores = layer.held_mixers().map(mixers::load);
        let cores = cores.collect::<Result<Vec<_>>>()?;
        let mut packed = pack(layer.products().into_iter(), self.cpu.threads())?.into_iter();
        let mut take = |count| packed.by_ref().take(count).collect();
        for (mixer, core) in layer.held_mixers().zip(cores) {
            self.mixers.push(LoadedMixer {
                norm: mixer.norm().clone(),
                takes_ngrams: matches!(mixer, Mixer::Ngrams(_)),
                projections: take(mixer.projections().len()),
                core: Mutex::new(core),
                mixed_width: mixer.output().map_or(0, |it| it.weight.columns()),
                output: take(mixer.output().iter().len()),
            });
        }
        for routing in layer.routings() {
            self.routings.push(LoadedRouting {
                routing: routing.without_weights(),
                matrices: take(routing.products().len()),
            });
        }
        for connection in layer.connections() {
            self.connections.push(LoadedConnection {
                connection: connection.without_weights(),
                matrices: take(connection.products().len()),
            });
        }
        self.output_norms.extend(layer.output_norms().cloned());
        self.residual_scale = layer.0.residual_scale;
        self.final_norm.clone_from(&layer.0.final_norm);
        Ok(())
    }

    fn begin(self: Arc<Self>, batch: &Batch, residual: Rows) -> Result<Box<dyn Activations>> {
        let (residual, streams) = match self.connections.is_empty() {
            true => (residual, None),
            false => (Rows::zeros(0, 1), Some(Streams::new(residual))),
        };
        Ok(Box::new(CpuActivations {
            backbone: self,
            batch: batch.clone(),
            tokens: batch.tokens().collect(),
            residual,
            streams,
            extras: Extras::default(),
            diverted: None,
            first_branch: None,
            scratch: Scratch::default(),
        }))
    }
}

struct CpuActivations {
    backbone: Arc<CpuBackbone>,
    batch: Batch,
    /// Of the rows that it still has.
    tokens: Vec<u32>,
    /// With `streams`, only the current block's input.
    residual: Rows,
    streams: Option<Streams>,
    extras: Extras,
    /// Takes the blocks' outputs in the residual's place.
    diverted: Option<Rows>,
    first_branch: Option<Rows>,
    scratch: Scratch,
}

impl CpuActivations {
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

    /// Leaves the mixer's output in the workspace's [`Product`].
    fn run(&mut self, mixer: &LoadedMixer, workspace: &mut Workspace) {
        let Workspace {
            team,
            product,
            rows,
            mixers,
            ..
        } = workspace;
        let (count, width) = (self.tokens.len(), mixer.norm.gain.len());
        let input = reuse(rows, count * width);
        match self.extras.ngrams.take_if(|_| mixer.takes_ngrams) {
            Some(ngrams) => input.copy_from_slice(ngrams.values()),
            None => self.normalize_into(team, &mixer.norm, input),
        }
        product.compute(team, &mixer.projections, Input::new(input, width));

        let mixed = reuse(rows, count * mixer.mixed_width);
        let pass = MixerPass {
            batch: &self.batch,
            team,
            projected: product,
            device_scratch: mixers,
            step_scratch: &mut self.scratch,
            selected: &mut self.extras.selected,
            streams: self.streams.as_mut().map(|it| &mut it.rows),
        };
        lock(&mixer.core).mix(pass, mixed);
        if !mixer.output.is_empty() {
            product.compute(team, &mixer.output, Input::new(mixed, mixer.mixed_width));
        }
    }
}

impl Activations for CpuActivations {
    fn receive(&mut self, extras: Extras) -> Result<()> {
        self.extras = extras;
        Ok(())
    }

    fn selected(&mut self) -> Result<Vec<u32>> {
        Ok(std::mem::take(&mut self.extras.selected))
    }

    fn read_streams(&mut self, connection: usize) -> Result<()> {
        let streams = self.streams.as_mut().expect("the backbone has connections");
        let connection = &self.backbone.connections[connection];
        self.residual = streams.read(&mut self.backbone.cpu.workspace(), connection);
        self.divert()
    }

    fn write_streams(&mut self) -> Result<()> {
        let streams = self.streams.as_mut().expect("the backbone has connections");
        let output = self.diverted.take().expect("the streams were read");
        streams.write(&mut self.backbone.cpu.workspace().team, &output);
        Ok(())
    }

    fn mix(&mut self, mixer: usize) -> Result<()> {
        let backbone = self.backbone.clone();
        let workspace = &mut *backbone.cpu.workspace();
        self.run(&backbone.mixers[mixer], workspace);
        if backbone.mixers[mixer].output.is_empty() {
            return Ok(());
        }
        let (Workspace { team, product, .. }, hidden) = (workspace, self.residual.width());
        team.for_each_row(
            self.diverted
                .as_mut()
                .unwrap_or(&mut self.residual)
                .values_mut(),
            hidden,
            |row, residual, worker| {
                let output = product.row(0, row);
                add_lines(worker.core.isa, residual, backbone.residual_scale, output);
            },
        );
        Ok(())
    }

    fn mixer_output(&mut self, mixer: usize) -> Result<Rows> {
        let backbone = self.backbone.clone();
        let workspace = &mut *backbone.cpu.workspace();
        self.run(&backbone.mixers[mixer], workspace);
        let (Workspace { team, product, .. }, hidden) = (workspace, self.residual.width());
        let mut output = Rows::zeros(self.residual.count(), hidden);
        team.for_each_row(output.values_mut(), hidden, |row, output, _| {
            product.copy_row(0, row, output);
        });
        Ok(output)
    }

    fn keep(&mut self, rows: &[usize]) -> Result<()> {
        let all = (self.streams.as_mut()).map_or(&mut self.residual, |it| &mut it.rows);
        *all = all.select(rows);
        self.tokens = rows.iter().map(|&row| self.tokens[row]).collect();
        Ok(())
    }

    fn route(&mut self, block: usize) -> Result<(Rows, Routes)> {
        let block = &self.backbone.routings[block];
        let Workspace { team, product, .. } = &mut *self.backbone.cpu.workspace();
        let rows = self.normalized(team, &block.routing.norm);
        let own_norm = block
            .routing
            .router
            .as_ref()
            .and_then(|it| it.norm.as_ref());
        let own_rows = own_norm.map(|norm| self.normalized(team, norm));
        let input = own_rows.as_ref().unwrap_or(&rows);
        let routes = block.route(team, product, input, &self.tokens)?;
        Ok((rows, routes))
    }

    fn add(&mut self, output: &Rows) -> Result<()> {
        let (team, width) = (&mut self.backbone.cpu.workspace().team, output.width());
        let scale = self.backbone.residual_scale;
        let sums = self.diverted.as_mut().unwrap_or(&mut self.residual);
        team.for_each_row(sums.values_mut(), width, |row, residual, _| {
            let output = &output.values()[row * width..];
            residual
                .iter_mut()
                .zip(output)
                .for_each(|(sum, output)| *sum += scale * output);
        });
        Ok(())
    }

    fn divert(&mut self) -> Result<()> {
        self.diverted = Some(Rows::zeros(self.residual.count(), self.residual.width()));
        Ok(())
    }

    fn normalize_output(&mut self, norm: usize) -> Result<()> {
        let OutputNorm {
            norm,
            branch,
            rescale,
        } = &self.backbone.output_norms[norm];
        let (team, width) = (
            &mut self.backbone.cpu.workspace().team,
            self.residual.width(),
        );
        let mut output = self.diverted.take().expect("a block's output was diverted");
        let first = self.first_branch.take();
        team.for_each_row(output.values_mut(), width, |row, output, worker| {
            normalize(worker.core.isa, output, &norm.gain, norm.epsilon);
            if let (Branch::Second(joint), Some(first)) = (branch, &first) {
                let pairs = output.iter_mut().zip(&first.values()[row * width..]);
                pairs.for_each(|(sum, first)| *sum += first);
                normalize(worker.core.isa, output, &joint.gain, joint.epsilon);
            }
        });
        if matches!(branch, Branch::First) {
            self.first_branch = Some(output);
            return Ok(());
        }
        team.for_each_row(self.residual.values_mut(), width, |row, residual, _| {
            let pairs = residual.iter_mut().zip(&output.values()[row * width..]);
            pairs.for_each(|(sum, output)| *sum = (*sum + output) * rescale);
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<Rows> {
        Ok(match &self.backbone.final_norm {
            Some(norm) => self.normalized(&mut self.backbone.cpu.workspace().team, norm),
            None => (self.streams.take()).map_or_else(|| self.residual.clone(), |it| it.rows),
        })
    }
}

impl LoadedRouting {
    /// The routes of `rows`, which are normalised.
    fn route(
        &self,
        team: &mut Team,
        product: &mut Product,
        rows: &Rows,
        tokens: &[u32],
    ) -> Result<Routes> {
        let Some(router) = &self.routing.router else {
            return Ok(Routes::dense(rows.count()));
        };
        product.compute(
            team,
            &self.matrices,
            Input::new(rows.values(), rows.width()),
        );
        let per_row = router.routes_per_row();
        let mut routes: Vec<Route> = bytemuck::zeroed_vec(rows.count() * per_row);
        team.for_each_row(&mut routes, per_row, |row, routes, worker| {
            let logits = reuse(&mut worker.lines, self.matrices[0].strips());
            logits
                .iter_mut()
                .zip(product.row(0, row))
                .for_each(|(to, line)| *to = *line);
            router::choose(worker.core.isa, router, tokens[row], logits, routes);
        });
        Routes::new(per_row, routes)
    }
}
