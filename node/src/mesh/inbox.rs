//! Where mail waits for its reader, or a reader for its mail.

use std::{collections::BTreeMap, sync::Mutex};

use tokio::sync::oneshot;

use crate::{
    Result,
    limits::MAILBOX_MESSAGES,
    protocol::{Address, Epoch, Mail, Tag, malformed},
    runtime::lock,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub epoch: Epoch,
    pub from: Address,
    pub tag: Tag,
}

enum Slot {
    Arrived(Mail),
    Awaited(oneshot::Sender<Mail>),
}

#[derive(Default)]
struct State {
    epoch: Epoch,
    slots: BTreeMap<Key, Slot>,
    requests: u64,
}

/// The mail of one address.
#[derive(Default)]
pub(crate) struct Inbox(Mutex<State>);

impl Inbox {
    /// Drops the mail of earlier epochs, and any that is still to come.
    pub(crate) fn begin_epoch(&self, epoch: Epoch) {
        let mut state = lock(&self.0);
        state.epoch = state.epoch.max(epoch);
        state.slots.retain(|key, _| key.epoch >= epoch);
    }

    pub(crate) fn put(&self, epoch: Epoch, from: Address, tag: Tag, mail: Mail) -> Result<()> {
        let (mut state, key) = (lock(&self.0), Key { epoch, from, tag });
        if epoch < state.epoch {
            return Ok(());
        }
        match state.slots.remove(&key) {
            Some(Slot::Awaited(reader)) => drop(reader.send(mail)),
            Some(Slot::Arrived(_)) => return Err(malformed(format!("it sends {tag:?} twice"))),
            None if state.slots.len() >= MAILBOX_MESSAGES => {
                return Err(malformed("it sends more than was asked for"));
            }
            None => drop(state.slots.insert(key, Slot::Arrived(mail))),
        }
        Ok(())
    }

    /// Waits for some mail. If its epoch ends first, it waits for ever: its batch is abandoned.
    pub(super) async fn take(&self, key: Key) -> Mail {
        let (reader, arrival) = oneshot::channel();
        {
            let mut state = lock(&self.0);
            if let Some(Slot::Arrived(mail)) = state.slots.remove(&key) {
                return mail;
            }
            state.slots.insert(key, Slot::Awaited(reader));
        }
        match arrival.await {
            Ok(mail) => mail,
            Err(_) => std::future::pending().await,
        }
    }

    /// A tag that no other request from this address has.
    pub(super) fn reply_tag(&self) -> Tag {
        let mut state = lock(&self.0);
        state.requests += 1;
        Tag::Reply(state.requests)
    }
}
