//! Streaming weights from the checkpoint to a rank, a few bands at a time.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use partita_engine::{Matrix, Offload, ShardWeights};
use partita_transport::{FrameWriter, Link};

use crate::{Error, Result, limits::BAND_BYTES, protocol::*, runtime::Executor};

/// A rank is given up if it takes longer than this, plus a second for every megabyte.
const LOAD_PATIENCE: Duration = Duration::from_secs(60);

/// Offers `cargo`, and sends it unless the rank `caches` and has it already. Says how many
/// bytes were sent.
pub(super) async fn ship(
    link: &Link,
    id: HoldingId,
    (cargo, spill): (&ShardWeights, Offload),
    caches: bool,
    disk: &(dyn Executor + 'static),
) -> Result<u64> {
    let bands = matrices(cargo)?;
    let bytes = bands.iter().map(Matrix::bytes).sum::<usize>() as u64;
    let patience = LOAD_PATIENCE + Duration::from_secs(bytes >> 20);
    let key = if caches {
        Some(hash(bands.clone(), disk).await?)
    } else {
        None
    };

    let (writer, mut reader) = link.open().await?;
    let mut writer = writer.in_background();
    writer
        .send(
            &Purpose::Load {
                id,
                layout: Layout::of(cargo),
                spill,
                key,
            },
            &[],
        )
        .await?;
    let mut answer = async || {
        let slow = |_| Error::Rank(format!("it has not loaded its weights in {patience:.0?}"));
        Ok::<_, Error>(
            tokio::time::timeout(patience, reader.expect())
                .await
                .map_err(slow)??
                .0,
        )
    };
    let mut outcome = answer().await?;
    let needed = matches!(outcome, Loading::Send);
    if needed {
        send(bands, &mut writer, disk, patience).await?;
        outcome = answer().await?;
    }
    match outcome {
        Loading::Loaded => Ok(if needed { bytes } else { 0 }),
        Loading::Failed(cause) => Err(Error::Rank(cause)),
        Loading::Send => Err(malformed("it asks for the same weights twice")),
    }
}

async fn hash(bands: Vec<Matrix>, disk: &(dyn Executor + 'static)) -> Result<ShardKey> {
    let hash = move || {
        let mut hasher = blake3::Hasher::new();
        for band in bands {
            hasher.update(&band.read()?);
        }
        Ok(hasher.finalize().into())
    };
    disk.aside(hash).await
}

/// Reads the next bands while the last ones are sent.
async fn send(
    bands: Vec<Matrix>,
    writer: &mut FrameWriter,
    disk: &(dyn Executor + 'static),
    patience: Duration,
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
        disk.aside(move || {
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
            tokio::time::timeout(patience, writer.send(&(), &[band]))
                .await
                .map_err(stuck)??;
        }
    }
    Ok(())
}
