//! When the pipeline takes up a new table.
//!
//! New holders of experts cost only a wait for the batches in flight. New backbones cost the KV
//! cache, so unless the old ones are lost, they wait until their own is warmed up, or for a moment
//! when nobody is being answered.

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
    /// As the last [`Epochs::begin`] was told.
    returns_final_rows: bool,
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
            returns_final_rows: false,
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

    /// The table in force, if `latest` has other backbones and waits to take its place.
    pub(super) fn being_replaced(&self) -> Option<&Arc<Table>> {
        self.deadline.and(self.current.as_ref()).map(|it| &it.table)
    }

    /// Installs `table` for a turn of its warm-up, or the old one again after that. The scheduler's
    /// pages and the deadline stay as they are. Nothing may be in flight.
    pub(super) fn switch(&mut self, table: Arc<Table>) -> Result<Arc<Installed>> {
        let deadline = self.deadline;
        self.end();
        self.deadline = deadline;
        self.install(table)
    }

    fn install(&mut self, table: Arc<Table>) -> Result<Arc<Installed>> {
        self.exchanger.port.epoch += 1;
        let installed = Installed::new(
            table,
            self.home.clone(),
            self.exchanger.clone(),
            self.returns_final_rows,
        )?;
        Ok(self.current.insert(installed).clone())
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
        self.returns_final_rows = returns_final_rows;
        let keeps_state = self
            .state
            .as_ref()
            .is_some_and(|state| table.has_state(state));
        let state = table.state();
        self.install(table)?;
        self.state = Some(state);
        Ok(keeps_state)
    }
}
