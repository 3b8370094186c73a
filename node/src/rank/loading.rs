//! Putting weights on a rank's devices: straight from the checkpoint, or as they come over a link.
//! It happens beside the rank's arithmetic, which goes on.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::OptionFuture;
use partita_engine::{Backbone, DecoderLoader, DecoderSite, Matrix, Offload, ShardWeights};
use partita_transport::{FrameReader, FrameWriter};

use super::{Rank, Shard, Shards};
use crate::{
    Result,
    protocol::{Loading, Offer, Origin, ShardId, ShardKey, Weights, malformed},
};

#[derive(Clone)]
pub(crate) struct Loader {
    pub rank: Rank,
    pub shards: Arc<Shards>,
}

impl Loader {
    pub(super) async fn load(
        &self,
        id: ShardId,
        weights: ShardWeights,
        offload: Offload,
    ) -> Result<()> {
        let placer = self.rank.placer.clone();
        let load = move || match weights {
            ShardWeights::Experts(shard) => {
                Ok(Shard::Experts(placer.load_shard(&shard, &offload)?.into()))
            }
            ShardWeights::Head(head) => Ok(Shard::Head(placer.load_head(&head, &offload)?.into())),
        };
        self.shards.insert(id, self.rank.executor.read(load).await?);
        Ok(())
    }

    pub(super) async fn load_backbone(
        &self,
        id: ShardId,
        layers: Vec<Backbone>,
        site: DecoderSite,
    ) -> Result<()> {
        let mut decoder = self.rank.placer.begin_decoder(site);
        for layer in layers {
            decoder = self.push_layer(decoder, layer).await?;
        }
        self.finish_backbone(id, decoder).await
    }

    async fn push_layer(
        &self,
        mut decoder: DecoderLoader,
        layer: Backbone,
    ) -> Result<DecoderLoader> {
        self.rank
            .executor
            .read(move || Ok(decoder.push(&layer).map(|()| decoder)?))
            .await
    }

    async fn finish_backbone(&self, id: ShardId, decoder: DecoderLoader) -> Result<()> {
        let decoder = self
            .rank
            .executor
            .aside(move || Ok(decoder.finish()?))
            .await?;
        self.shards.insert(id, Shard::Backbone(decoder));
        Ok(())
    }

    /// Takes experts or a part of the output head from the coordinator.
    pub(crate) async fn receive(
        &self,
        writer: &mut FrameWriter,
        reader: &mut FrameReader,
        id: ShardId,
        offload: Offload,
    ) -> Result<()> {
        let load = async |weights| match weights {
            Weights::Shard(weights) => self.load(id, weights, offload).await,
            Weights::Backbone(_) => Err(malformed("a shard was due")),
        };
        self.receive_weights(writer, reader, load).await
    }

    /// Takes a backbone layer by layer, so that only one is ever in memory twice. The caller
    /// answers for the last layer.
    pub(crate) async fn receive_backbone(
        &self,
        writer: &mut FrameWriter,
        reader: &mut FrameReader,
        id: ShardId,
        layers: usize,
        site: DecoderSite,
    ) -> Result<()> {
        let mut decoder = self.rank.placer.begin_decoder(site);
        for layer in 0..layers {
            if layer > 0 {
                writer.send(&Loading::Loaded, &[]).await?;
            }
            let push = async |weights| match weights {
                Weights::Backbone(layer) => self.push_layer(decoder, layer).await,
                Weights::Shard(_) => Err(malformed("a layer of a backbone was due")),
            };
            decoder = self.receive_weights(writer, reader, push).await?;
        }
        self.finish_backbone(id, decoder).await
    }

    /// Reads an offer, finds its matrices on the disk or asks for them, and has them loaded
    /// while the cache is written.
    async fn receive_weights<T>(
        &self,
        writer: &mut FrameWriter,
        reader: &mut FrameReader,
        load: impl AsyncFnOnce(Weights) -> Result<T>,
    ) -> Result<T> {
        let Offer {
            description,
            key,
            origin,
        } = reader.expect().await?.0;
        let shapes = description.shapes();
        if self.rank.info.modelled {
            let made_up = shapes
                .iter()
                .map(|it| Matrix::random(it.format, it.rows, it.columns, 0, 1.0));
            return load(description.assemble(made_up.collect::<Result<_, _>>()?)?).await;
        }
        let lengths: Vec<_> = shapes.iter().map(|shape| shape.bytes()).collect();
        let found = match self.cached(key, &lengths).await? {
            None => self.read_from_checkpoint(key, origin, &lengths).await?,
            cached => cached,
        };
        let (parts, caching) = match found {
            Some(parts) => (parts, None),
            None => {
                writer.send(&Loading::Send, &[]).await?;
                let parts = receive_matrices(reader, &lengths).await?;
                let caching = self.rank.disk.clone().zip(key).map(|(disk, key)| {
                    let parts = parts.clone();
                    self.rank
                        .executor
                        .run_aside(Box::new(move || disk.write(&key, &parts)))
                });
                (parts, caching)
            }
        };
        let matrices = shapes.iter().zip(parts);
        let matrices =
            matrices.map(|(it, bytes)| Matrix::from_bytes(it.format, it.rows, it.columns, bytes));
        let weights = description.assemble(matrices.collect::<Result<_, _>>()?)?;
        futures::join!(load(weights), OptionFuture::from(caching)).0
    }

    /// Matrices of these `lengths` from the rank's own copy of the model.
    async fn read_from_checkpoint(
        &self,
        key: Option<ShardKey>,
        origin: Option<Origin>,
        lengths: &[usize],
    ) -> Result<Option<Vec<Bytes>>> {
        let (Some(checkpoint), Some(key), Some(origin)) =
            (self.rank.checkpoint.clone(), key, origin)
        else {
            return Ok(None);
        };
        let lengths = lengths.to_vec();
        let read = move || Ok(checkpoint.read(&origin, &key, &lengths));
        self.rank.executor.aside(read).await
    }

    /// Matrices of these `lengths` from the cache. Refuses any that could never fit.
    async fn cached(&self, key: Option<ShardKey>, lengths: &[usize]) -> Result<Option<Vec<Bytes>>> {
        let total = lengths
            .iter()
            .fold(0usize, |total, &length| total.saturating_add(length));
        let info = &self.rank.info;
        let gpu = info
            .gpu
            .as_ref()
            .map(|gpu| gpu.memory)
            .filter(|&bytes| bytes < u64::MAX);
        if total as u64 / 2 > info.memory.saturating_add(gpu.unwrap_or(0)) {
            return Err(malformed(format!(
                "it offers {total} bytes, far more than there is room for"
            )));
        }
        let Some((disk, key)) = self.rank.disk.clone().zip(key) else {
            return Ok(None);
        };
        let joined = self
            .rank
            .executor
            .aside(move || Ok(disk.read(&key, total)))
            .await?;
        Ok(joined.map(|mut joined| {
            lengths
                .iter()
                .map(|&length| joined.split_to(length))
                .collect()
        }))
    }
}

async fn receive_matrices(reader: &mut FrameReader, lengths: &[usize]) -> Result<Vec<Bytes>> {
    let mut matrices = Vec::new();
    for &length in lengths {
        let mut matrix = Vec::new();
        while matrix.len() < length {
            let ((), band) = reader.expect().await?;
            if matrix.is_empty() {
                matrix = band.into();
            } else {
                matrix.reserve_exact(length - matrix.len());
                matrix.extend_from_slice(&band);
            }
        }
        matrices.push(matrix.into());
    }
    Ok(matrices)
}
