//! The simplest driver of decoders, for testing devices.

use std::{ops::Range, sync::Arc};

use crate::*;

/// A whole model on one device, with no ranks. It may still be cut into stages and divided by heads.
pub(crate) struct Standalone {
    model: Arc<Model>,
    /// For each stage, the decoder of each member of its group.
    stages: Vec<Vec<Decoder>>,
    layers: Vec<LoadedShard>,
    head: LoadedHead,
}

impl Standalone {
    /// Moves all of `model` to `device`.
    pub(crate) fn load(device: &Device, model: &Arc<Model>) -> Result<Self> {
        Self::divided(device, model, model.layer_count(), &[1.0])
    }

    /// The same in stages of `stage_layers` layers, each divided by `head_shares`.
    pub(crate) fn divided(
        device: &Device,
        model: &Arc<Model>,
        stage_layers: usize,
        head_shares: &[f64],
    ) -> Result<Self> {
        let none = Offload::default();
        Self::placed(&placer(device)?, model, (stage_layers, head_shares), &none)
    }

    /// The same on `placer`, which keeps the experts of `offload` in RAM in every layer.
    pub(crate) fn placed(
        placer: &Placer,
        model: &Arc<Model>,
        (stage_layers, head_shares): (usize, &[f64]),
        offload: &Offload,
    ) -> Result<Self> {
        let count = model.layer_count();
        let group = |first: usize| {
            let layers = first..count.min(first + stage_layers);
            (0..head_shares.len())
                .map(|member| decoder(placer, model, layers.clone(), head_shares, member))
                .collect()
        };
        let shards = model
            .layers()
            .map(|(layer, _)| layer.shard(&layer.pieces()));
        let layers = shards.map(|shard| placer.load_shard(&shard?, offload));
        Ok(Self {
            model: model.clone(),
            stages: (0..count)
                .step_by(stage_layers)
                .map(group)
                .collect::<Result<_>>()?,
            layers: layers.collect::<Result<_>>()?,
            head: placer.load_head(&model.head, &Offload::default())?,
        })
    }

    /// The decoder of a model that is one undivided stage.
    pub(crate) fn decoder(&self) -> &Decoder {
        &self.stages[0][0]
    }

    /// Starts a step of that decoder.
    pub(crate) fn begin(&self, batch: &Batch) -> Result<Step> {
        self.decoder().begin(batch, self.model.embed(batch)?)
    }

    /// Runs one step, and returns the logits of the rows that asked for them.
    pub(crate) fn logits(&self, batch: &Batch) -> Result<Rows> {
        let mut rows = self.model.embed(batch)?;
        for group in &self.stages {
            rows = self.run_stage(group, batch, &rows)?;
        }
        self.model.finish_logits(&mut rows);
        Ok(rows)
    }

    /// Runs steps of the one undivided stage together: each passes a block before the next does.
    pub(crate) fn interleaved_logits(&self, batches: &[Batch]) -> Result<Vec<Rows>> {
        let steps = batches.iter().map(|batch| self.begin(batch));
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        for (index, shard) in self.layers.iter().enumerate() {
            let mut inputs = Vec::new();
            for step in &mut steps {
                assert_eq!(step.advance()?, Stop::FeedForward(index));
                inputs.push(step.route()?);
            }
            for (step, (rows, routes)) in steps.iter_mut().zip(inputs) {
                let term = self.decoder().post_reduce(index, &routes)?;
                step.add(&reduce([shard.partial(&rows, &routes)?], term)?)?;
            }
        }
        let finish = |mut step: Step| step.advance().and_then(|_| step.logits(&self.head));
        steps.into_iter().map(finish).collect()
    }

    /// The next stage's input, or the logits.
    fn run_stage(&self, group: &[Decoder], batch: &Batch, input: &Rows) -> Result<Rows> {
        let steps = group.iter().map(|it| it.begin(batch, input.clone()));
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        loop {
            let stop = steps[0].advance()?;
            for other in &mut steps[1..] {
                assert_eq!(other.advance()?, stop);
            }
            let output = match stop {
                Stop::FeedForward(layer) if steps.len() == 1 => {
                    steps[0].feed_forward(&self.layers[layer])?;
                    continue;
                }
                Stop::FeedForward(layer) => {
                    let (rows, routes) = steps[0].route()?;
                    let partial = self.layers[layer].partial(&rows, &routes)?;
                    reduce([partial], group[0].post_reduce(layer, &routes)?)?
                }
                Stop::Mixer => {
                    let parts = steps.iter_mut().map(Step::mixer_partial);
                    let (partials, mut terms): (Vec<_>, Vec<_>) = parts.collect::<Result<_>>()?;
                    reduce(partials, terms.pop().unwrap())?
                }
                Stop::End => return steps.pop().unwrap().residual(),
                Stop::Head => return steps.pop().unwrap().logits(&self.head),
                Stop::Done => return Ok(Rows::zeros(0, self.model.vocabulary())),
            };
            steps.iter_mut().try_for_each(|step| step.add(&output))?;
        }
    }
}

/// A machine that computes on `device`.
pub(crate) fn placer(device: &Device) -> Result<Placer> {
    if device.0.accelerator().is_none() {
        return Ok(Placer::new(device.clone(), PlacerOptions::default()));
    }
    let options = PlacerOptions {
        gpu: Some(device.clone()),
        ..Default::default()
    };
    Ok(Placer::new(
        Device::cpu(CpuOptions::new(1, false))?,
        options,
    ))
}

/// A decoder whose layers came as they do from a peer.
pub(super) fn decoder(
    placer: &Placer,
    model: &Model,
    layers: Range<usize>,
    head_shares: &[f64],
    member: usize,
) -> Result<Decoder> {
    let mut loader = placer.begin_decoder(DecoderSite::Gpu);
    for layer in layers {
        let sent = model.backbone(layer, head_shares, member)?;
        let copy =
            |it: &Matrix| Matrix::from_bytes(it.format(), it.rows(), it.columns(), it.read()?);
        let matrices = sent.matrices().iter().map(copy).collect::<Result<_>>()?;
        loader.push(&decode(&encode(&sent)).unwrap().with_matrices(matrices)?)?;
    }
    loader.finish()
}

pub(super) fn encode(layer: &Backbone) -> Vec<u8> {
    bincode::serde::encode_to_vec(layer, bincode::config::standard()).unwrap()
}

pub(super) fn decode(bytes: &[u8]) -> Option<Backbone> {
    let decoded = bincode::serde::decode_from_slice(bytes, bincode::config::standard());
    decoded.ok().map(|(layer, _)| layer)
}
