//! One address's way into the mesh.

use std::sync::Arc;

use super::{Inbox, Mesh, inbox::Key};
use crate::{
    Result,
    protocol::{Address, Envelope, Epoch, Forward, Mail, Message, Tag, Work},
};

/// Sends from one address, and reads its mail, in one epoch.
#[derive(Clone)]
pub(crate) struct Port {
    pub mesh: Arc<Mesh>,
    pub inbox: Arc<Inbox>,
    pub address: Address,
    pub epoch: Epoch,
}

impl Port {
    pub(crate) fn new(mesh: Arc<Mesh>, address: Address) -> Self {
        Self {
            mesh,
            inbox: Arc::default(),
            address,
            epoch: 0,
        }
    }

    pub(crate) fn in_epoch(&self, epoch: Epoch) -> Self {
        Self {
            epoch,
            ..self.clone()
        }
    }

    pub(crate) fn send(&self, to: Address, message: Message) -> Result<()> {
        self.mesh.send(Envelope {
            from: self.address,
            to,
            epoch: self.epoch,
            message,
        })
    }

    /// Sends a batch to the `members` of a stage, who must all read the same rows.
    pub(crate) fn send_batch(&self, members: &[Address], mut forward: Forward) -> Result<()> {
        if members.len() > 1 {
            forward.rows = forward.rows.rounded();
        }
        // No copy stays here, so that a member in this process can take the rows as they are.
        let copies = std::iter::repeat_n(forward, members.len());
        for (&member, forward) in members.iter().zip(copies) {
            self.send(member, Message::Forward(forward))?;
        }
        Ok(())
    }

    /// Asks `rank` to compute `work`. Its answer will have the tag that is returned.
    pub(crate) fn request(&self, rank: Address, work: Work) -> Result<Tag> {
        let tag = self.inbox.reply_tag();
        self.send(rank, Message::Compute(tag, work)).map(|()| tag)
    }

    /// Waits for mail, and reads it with `open`, which checks it.
    pub(crate) async fn receive<T>(
        &self,
        from: Address,
        tag: Tag,
        open: impl FnOnce(Mail) -> Result<T>,
    ) -> Result<T> {
        let mail = self
            .inbox
            .take(Key {
                epoch: self.epoch,
                from,
                tag,
            })
            .await;
        self.blame(from, open(mail)).await
    }

    /// Takes an error in `checked` as the fault of `sender`, and ends the link to it. The caller
    /// then waits, as for any lost rank, until the coordinator abandons the batch.
    pub(crate) async fn blame<T>(&self, sender: Address, checked: Result<T>) -> Result<T> {
        match checked {
            Ok(value) => Ok(value),
            Err(cause) => {
                self.mesh.reject(sender, cause)?;
                std::future::pending().await
            }
        }
    }
}
