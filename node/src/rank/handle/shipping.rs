//! Streaming weights from the checkpoint to a rank, a few bands at a time.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use partita_engine::Matrix;
use partita_transport::{FrameReader, FrameWriter, Link};
use tokio::time::timeout;

use super::RankHandle;
use crate::{
    Error, Result,
    limits::BAND_BYTES,
    protocol::{Loading, Offer, Origin, Purpose, ShardKey, Weights, malformed},
    rank::hashes::hash,
    runtime::Executor,
};

/// A rank is given up if it takes longer than this, plus a second for every megabyte.
const LOAD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Shipment {
    pub weights: Weights,
    pub origin: Option<Origin>,
}

/// Offers each of `shipments` in turn, and sends those that the rank does not find on its disk.
/// Says how many bytes were sent.
pub(super) async fn ship(
    link: &Link,
    rank: &RankHandle,
    purpose: Purpose,
    shipments: Vec<Shipment>,
    disk: &(dyn Executor + 'static),
) -> Result<u64> {
    let (writer, mut reader) = link.open().await?;
    let (mut writer, mut sent) = (writer.in_background(), 0);
    writer.send(&purpose, &[]).await?;
    for Shipment { weights, origin } in shipments {
        let matrices = weights.matrices()?;
        let bands: Vec<_> = matrices
            .iter()
            .filter(|it| it.bytes() > 0)
            .flat_map(|it| it.bands(BAND_BYTES))
            .collect();
        let bytes = bands.iter().map(Matrix::bytes).sum::<usize>() as u64;
        let limit = LOAD_TIMEOUT + Duration::from_secs(bytes >> 20);
        let key = if rank.info.caches {
            Some(key(rank, matrices, origin.clone(), disk).await?)
        } else {
            None
        };
        let offer = Offer {
            description: weights.describe(),
            key,
            origin,
        };
        writer.send(&offer, &[]).await?;
        if needs_weights(&mut reader, limit).await? {
            send(bands, &mut writer, disk, limit).await?;
            sent += bytes;
            if needs_weights(&mut reader, limit).await? {
                return Err(malformed("it asks for the same weights twice"));
            }
        }
    }
    Ok(sent)
}

/// Waits for the rank's answer.
async fn needs_weights(reader: &mut FrameReader, limit: Duration) -> Result<bool> {
    let slow = |_| Error::Rank(format!("it has not loaded its weights in {limit:.0?}"));
    match timeout(limit, reader.expect()).await.map_err(slow)??.0 {
        Loading::Send => Ok(true),
        Loading::Loaded => Ok(false),
        Loading::Failed(cause) => Err(Error::Rank(cause)),
    }
}

async fn key(
    rank: &RankHandle,
    matrices: Vec<Matrix>,
    origin: Option<Origin>,
    disk: &(dyn Executor + 'static),
) -> Result<ShardKey> {
    let terms = rank.admission.terms.clone();
    let find = move || match (&terms.hashes, origin) {
        (Some(known), Some(origin)) => known.get(&origin, &matrices),
        _ => hash(&matrices),
    };
    disk.read(find).await
}

/// Reads the next bands while the last ones are sent.
async fn send(
    bands: Vec<Matrix>,
    writer: &mut FrameWriter,
    disk: &(dyn Executor + 'static),
    limit: Duration,
) -> Result<()> {
    let mut bytes = 0;
    let together = |_: &Matrix, next: &Matrix| {
        bytes = if bytes >= BAND_BYTES {
            0
        } else {
            bytes + next.bytes()
        };
        bytes > 0
    };
    let batches: Vec<_> = bands.chunk_by(together).map(<[Matrix]>::to_vec).collect();
    let read = |batch: Vec<Matrix>| {
        disk.read(move || {
            Ok(batch
                .iter()
                .map(Matrix::read)
                .collect::<Result<Vec<Bytes>, _>>()?)
        })
    };
    let mut batches = stream::iter(batches).map(read).buffered(2);
    while let Some(batch) = batches.next().await {
        for band in batch? {
            let stuck = |_| Error::Rank("it has stopped taking its weights".into());
            timeout(limit, writer.send(&(), &[band]))
                .await
                .map_err(stuck)??;
        }
    }
    Ok(())
}
