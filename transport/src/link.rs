//! One authenticated connection.

use crate::{Error, FrameReader, FrameWriter, Result, tuning::LINK_WINDOW};

/// A connection whose two ends have proved their keys and agreed on the protocol. Clones share it.
#[derive(Clone, Debug)]
pub struct Link(pub(crate) quinn::Connection);

impl Link {
    /// Opens a channel. The peer learns of it with the first frame.
    pub async fn open(&self) -> Result<(FrameWriter, FrameReader)> {
        let (send, receive) = self.0.open_bi().await?;
        Ok((FrameWriter(send), FrameReader(receive)))
    }

    /// The next channel that the peer opens.
    pub async fn accept(&self) -> Result<(FrameWriter, FrameReader)> {
        let (send, receive) = self.0.accept_bi().await?;
        Ok((FrameWriter(send), FrameReader(receive)))
    }

    /// Lets the peer of a [public](crate::Endpoint::public) endpoint send at full speed.
    pub fn trust(&self) {
        self.0.set_receive_window(LINK_WINDOW.into());
    }

    /// Ends the link at once. The peer sees [`Error::Closed`] with `reason`.
    pub fn close(&self, reason: &str) {
        self.0.close(0u32.into(), reason.as_bytes());
    }

    /// Waits for the link to end, and says why it did.
    pub async fn closed(&self) -> Error {
        self.0.closed().await.into()
    }

    /// A number that grows whenever a channel's data arrives. Keep-alives do not count.
    pub fn received(&self) -> u64 {
        self.0.stats().frame_rx.stream
    }

    /// The address of the other end.
    pub fn peer(&self) -> std::net::SocketAddr {
        self.0.remote_address()
    }
}
