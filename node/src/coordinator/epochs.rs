//! When the pipeline takes up a new table.
//!
//! New holders of experts cost only a wait for the batches in flight. New backbones cost the KV
//! cache, so unless the old ones are lost, they wait for a moment when nobody is being answered.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use crate::{
    Result,
    group::{Exchanger, Home, StateKey, Table, Tables},
    pipeline::Installed,
    protocol::{Epoch, Message},
};

/// Requests that go on for longer than this are recomputed on the new backbones.
const LONGEST_WAIT_FOR_IDLE: Duration = Duration::from_secs(30);

pub(super) struct Epochs {
    home: Arc<Home>,
    exchanger: Exchanger,
    tables: Tables,
    current: Option<Arc<Installed>>,
    /// The backbones that the scheduler's pages are in.
    state: Option<StateKey>,
    /// Present while new backbones wait.
    deadline: Option<Instant>,
}

/// Why [`Epochs::news`] has returned.
pub(super) enum News {
    /// A rank of the current epoch is lost.
    Loss,
    /// There is a new table, or its time has come.
    Table,
}

impl Epochs {
    pub(super) fn new(home: Arc<Home>, exchanger: Exchanger, tables: Tables) -> Self {
        Self {
            home,
            exchanger,
            tables,
            current: None,
            state: None,
            deadline: None,
        }
    }

    pub(super) fn number(&self) -> Epoch {
        self.exchanger.port.epoch
    }

    pub(super) fn current(&self) -> Option<&Arc<Installed>> {
        self.current.as_ref()
    }

    pub(super) fn latest(&self) -> Result<Arc<Table>> {
        self.tables.borrow().clone()
    }

    pub(super) async fn news(&mut self) -> News {
        let loss = self.current.as_ref().map(|current| current.loss());
        let deadline = self.deadline.filter(|&deadline| deadline > Instant::now());
        tokio::select! {
            biased;
            Some(()) = futures::future::OptionFuture::from(loss) => News::Loss,
            Ok(()) = self.tables.changed() => News::Table,
            Some(()) = futures::future::OptionFuture::from(deadline.map(sleep_until)) => News::Table,
            else => std::future::pending().await,
        }
    }

    /// Whether the current epoch, if there is one, should give way to `latest`.
    pub(super) fn is_outdated(&mut self, latest: &Table, is_idle: bool) -> bool {
        let Some(current) = &self.current else {
            return true;
        };
        if self
            .state
            .as_ref()
            .is_some_and(|state| latest.has_state(state))
        {
            self.deadline = None;
            return current.table.version != latest.version;
        }
        let is_broken = !latest.stages.is_empty() && !latest.is_usable();
        let deadline = *self
            .deadline
            .get_or_insert(Instant::now() + LONGEST_WAIT_FOR_IDLE);
        !is_broken && (is_idle || deadline <= Instant::now())
    }

    /// Has every rank drop its stages, and with them any batch in flight.
    pub(super) fn end(&mut self) {
        let Some(ended) = self.current.take() else {
            return;
        };
        self.deadline = None;
        self.exchanger.port.epoch += 1;
        for rank in ended.members() {
            let _ = self.exchanger.port.send(rank, Message::Install(Vec::new()));
        }
    }

    /// Installs a usable table. Says whether the KV cache is still as it was.
    pub(super) fn begin(&mut self, table: Arc<Table>, returns_final_rows: bool) -> Result<bool> {
        self.exchanger.port.epoch += 1;
        let keeps_state = self
            .state
            .as_ref()
            .is_some_and(|state| table.has_state(state));
        let state = table.state();
        self.current = Some(Installed::new(
            table,
            self.home.clone(),
            self.exchanger.clone(),
            returns_final_rows,
        )?);
        self.state = Some(state);
        Ok(keeps_state)
    }
}
