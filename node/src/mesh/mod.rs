//! Getting a message to a rank, wherever that is: in this process, at the end of a link, or beyond
//! the coordinator, which relays between ranks that cannot reach each other.

mod inbox;
mod link;
mod port;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

pub(crate) use inbox::Inbox;
pub(crate) use link::{Connection, time_link};
pub(crate) use port::Port;

use crate::{
    Error, Result,
    protocol::{Address, Envelope},
};

/// Takes the messages for an address in this process. It must not block.
pub(crate) trait Recipient: Send + Sync {
    /// An error means that the sender has broken the protocol.
    fn deliver(&self, envelope: Envelope) -> Result<()>;
}

#[derive(Clone)]
enum Route {
    Local(Arc<dyn Recipient>),
    Link(link::Outbox),
}

/// The routes of one process in one job.
pub(crate) struct Mesh {
    coordinator: Address,
    routes: RwLock<BTreeMap<Address, Route>>,
    /// Whether a message may still be waiting for this thread to send its packets.
    is_sending: AtomicBool,
}

impl Mesh {
    pub(crate) fn new(coordinator: Address) -> Arc<Self> {
        Arc::new(Self {
            coordinator,
            routes: RwLock::default(),
            is_sending: false.into(),
        })
    }

    pub(crate) fn coordinator(&self) -> Address {
        self.coordinator
    }

    /// Hands the messages for `address` to `recipient` from now on.
    pub(crate) fn attach(&self, address: Address, recipient: Arc<dyn Recipient>) {
        self.set_route(address, Route::Local(recipient));
    }

    fn routes(&self) -> RwLockReadGuard<'_, BTreeMap<Address, Route>> {
        self.routes.read().unwrap_or_else(|it| it.into_inner())
    }

    fn set_route(&self, address: Address, route: Route) {
        self.routes
            .write()
            .unwrap_or_else(|it| it.into_inner())
            .insert(address, route);
    }

    /// The direct route to `address`, if there is one that works.
    fn direct(&self, address: Address) -> Option<Route> {
        let routes = self.routes();
        let works = |route: &&Route| !matches!(route, Route::Link(outbox) if outbox.is_closed());
        routes.get(&address).filter(works).cloned()
    }

    /// The direct route, or else the link to the coordinator. The coordinator has no other route.
    fn route(&self, address: Address) -> Option<Route> {
        let relay = || {
            self.direct(self.coordinator)
                .filter(|it| matches!(it, Route::Link(_)))
        };
        self.direct(address).or_else(relay)
    }

    /// The link that leads straight to `address`.
    pub(crate) fn link_to(&self, address: Address) -> Option<partita_transport::Link> {
        match self.direct(address)? {
            Route::Link(outbox) => Some(outbox.link),
            Route::Local(_) => None,
        }
    }

    /// Sends without waiting. A message for a rank that is gone is dropped: the coordinator learns
    /// of every loss, and abandons the batches that it affects.
    pub(crate) fn send(&self, envelope: Envelope) -> Result<()> {
        match self.route(envelope.to) {
            Some(Route::Local(recipient)) => return recipient.deliver(envelope),
            Some(Route::Link(outbox)) => {
                self.is_sending.store(true, Relaxed);
                outbox.push(envelope);
            }
            None => {}
        }
        Ok(())
    }

    /// Whether this thread carries packets, and so must never be held up for long.
    pub(crate) fn has_links(&self) -> bool {
        let routes = self.routes();
        routes.values().any(|route| matches!(route, Route::Link(_)))
    }

    /// Lets the packets of what was sent leave, before a computation takes the thread.
    pub(crate) async fn flush(&self) {
        if self.is_sending.load(Relaxed) {
            tokio::task::yield_now().await;
            self.is_sending.store(false, Relaxed);
        }
    }

    /// Ends the link over which `sender` has sent something bad. Gives `cause` back if the sender
    /// is in this process, where there is no link to end.
    pub(crate) fn reject(&self, sender: Address, cause: Error) -> Result<()> {
        match self.route(sender) {
            Some(Route::Local(_)) => return Err(cause),
            Some(Route::Link(outbox)) => outbox.fail(cause),
            None => {}
        }
        Ok(())
    }
}
