//! Frames on a stream: two little-endian `u32` lengths, a header, then raw payload bytes.

use bytes::Bytes;
use quinn::{ReadExactError, RecvStream, SendStream};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result, codec};

/// The largest header: room for a layer's biases, or the page tables of a full batch.
pub(crate) const MAX_HEADER_BYTES: usize = 16 << 20;

/// The largest payload: 8,192 rows of 16,384 values, with their routes.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 30;

/// What is set aside on a length's word alone; beyond it, memory grows only as bytes arrive.
const TRUSTED_BYTES: usize = 8 << 20;

/// The largest parts of a frame.
#[derive(Clone, Copy)]
struct Limits {
    header: usize,
    payload: usize,
}

const ANY_FRAME: Limits = Limits {
    header: MAX_HEADER_BYTES,
    payload: MAX_PAYLOAD_BYTES,
};

/// Several times a version, or a name with some keys.
const GREETING: Limits = Limits {
    header: 8 << 10,
    payload: 0,
};

fn check_lengths(header: usize, payload: usize, limits: Limits) -> Result<()> {
    let parts = [
        ("header", header, limits.header),
        ("payload", payload, limits.payload),
    ];
    match parts.into_iter().find(|(_, bytes, limit)| bytes > limit) {
        Some((part, bytes, limit)) => Err(Error::Oversized { part, bytes, limit }),
        None => Ok(()),
    }
}

fn missing() -> Error {
    Error::Malformed("a frame is missing".into())
}

/// The sending half of a channel. Dropping it ends the channel after what was sent.
#[derive(Debug)]
pub struct FrameWriter(pub(crate) SendStream);

impl FrameWriter {
    /// Queues a frame whose payload is `parts`, joined. Waits only while the peer's window is full.
    ///
    /// Not cancel-safe: a channel whose send was abandoned must be dropped.
    pub async fn send(&mut self, header: &impl Serialize, parts: &[Bytes]) -> Result<()> {
        let header = codec::encode(header)?;
        let payload = parts.iter().map(Bytes::len).sum();
        check_lengths(header.len(), payload, ANY_FRAME)?;
        let lengths = [header.len(), payload].map(|length| (length as u32).to_le_bytes());
        let opening = Bytes::from([lengths.as_flattened(), &header].concat());
        let mut chunks: Vec<_> = [opening].into_iter().chain(parts.iter().cloned()).collect();
        Ok(self.0.write_all_chunks(&mut chunks).await?)
    }

    /// Sends bytes with no framing, as a test of a peer's defences needs.
    #[doc(hidden)]
    pub async fn send_unframed(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.write_all(bytes).await?)
    }

    /// Lets the link's other channels go first, so that bulk data does not delay them.
    pub fn in_background(self) -> Self {
        // This fails only on a closed stream, which the next send reports.
        let _ = self.0.set_priority(-1);
        self
    }
}

/// The receiving half of a channel.
#[derive(Debug)]
pub struct FrameReader(pub(crate) RecvStream);

impl FrameReader {
    /// The next frame's header and payload, or `None` if the peer ended the channel between frames.
    ///
    /// Not cancel-safe: a channel whose receive was abandoned must be dropped.
    pub async fn receive<Header: DeserializeOwned>(&mut self) -> Result<Option<(Header, Bytes)>> {
        self.receive_within(ANY_FRAME).await
    }

    async fn receive_within<Header: DeserializeOwned>(
        &mut self,
        limits: Limits,
    ) -> Result<Option<(Header, Bytes)>> {
        let mut lengths = [[0; 4]; 2];
        match self.0.read_exact(lengths.as_flattened_mut()).await {
            Err(ReadExactError::FinishedEarly(0)) => return Ok(None),
            read => read?,
        }
        let [header, payload] = lengths.map(|length| u32::from_le_bytes(length) as usize);
        check_lengths(header, payload, limits)?;
        let header = codec::decode(&self.read(header).await?)?;
        Ok(Some((header, self.read(payload).await?.into())))
    }

    /// The next frame, which must come.
    pub async fn expect<Header: DeserializeOwned>(&mut self) -> Result<(Header, Bytes)> {
        self.receive().await?.ok_or_else(missing)
    }

    /// The next frame, which must come and be small: its sender has not proved anything yet.
    pub async fn expect_greeting<Header: DeserializeOwned>(&mut self) -> Result<Header> {
        Ok(self.receive_within(GREETING).await?.ok_or_else(missing)?.0)
    }

    async fn read(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length.min(TRUSTED_BYTES));
        while bytes.len() < length {
            let chunk = self.0.read_chunk(length - bytes.len(), true).await;
            let chunk = chunk.map_err(ReadExactError::ReadError)?;
            bytes.extend_from_slice(
                &chunk
                    .ok_or(ReadExactError::FinishedEarly(bytes.len()))?
                    .bytes,
            );
        }
        Ok(bytes)
    }
}
