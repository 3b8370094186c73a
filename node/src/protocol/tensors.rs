//! Rows, routes and partials, and their raw bytes on the wire.

use std::sync::Arc;

use bytes::Bytes;
use partita_engine::{Partial, Route, Routes, Rows};

use super::{HoldingId, Order, Task, Ticket, malformed};
use crate::Result;

/// What one rank computes in one exchange.
#[derive(Clone, Debug)]
pub(crate) enum Work {
    Partial { parcels: Vec<HoldingId>, rows: Arc<Rows>, routes: Arc<Routes> },
    Logits { head: HoldingId, rows: Arc<Rows> },
}

#[derive(Debug)]
pub(crate) enum Answer {
    Partial(Partial),
    Logits(Rows),
}

/// Lets QUIC send values from where they lie.
struct Lent<T>(T, fn(&T) -> &[u8]);

impl<T> AsRef<[u8]> for Lent<T> {
    fn as_ref(&self) -> &[u8] {
        self.1(&self.0)
    }
}

impl Work {
    pub(crate) fn rows(&self) -> &Arc<Rows> {
        let (Self::Partial { rows, .. } | Self::Logits { rows, .. }) = self;
        rows
    }

    pub(crate) fn encode(self, ticket: Ticket) -> (Order, Vec<Bytes>) {
        let (width, rows) = (self.rows().width(), self.rows().count());
        let values = Lent(self.rows().clone(), |rows| bytemuck::cast_slice(rows.values()));
        let mut payload = vec![Bytes::from_owner(values)];
        let task = match self {
            Self::Logits { head, .. } => Task::Logits { head },
            Self::Partial { parcels, routes, .. } => {
                payload.push(Bytes::copy_from_slice(bytemuck::cast_slice(routes.all())));
                Task::Partial { parcels, routes_per_row: routes.per_row() }
            }
        };
        (Order::Compute { ticket, width, rows, task }, payload)
    }

    pub(crate) fn decode(width: usize, rows: usize, task: Task, payload: &[u8]) -> Result<Self> {
        let length = width.saturating_mul(rows).saturating_mul(size_of::<f32>());
        let (values, routes) = (payload.split_at_checked(length))
            .filter(|(_, routes)| routes.len().is_multiple_of(size_of::<Route>()))
            .ok_or_else(|| malformed("its payload is not the rows that it announces"))?;
        let rows = Arc::new(Rows::new(width, bytemuck::pod_collect_to_vec(values))?);
        Ok(match task {
            Task::Logits { head } => Self::Logits { head, rows },
            Task::Partial { parcels, routes_per_row } => {
                let routes = Routes::new(routes_per_row, bytemuck::pod_collect_to_vec(routes))?;
                Self::Partial { parcels, rows, routes: Arc::new(routes) }
            }
        })
    }
}

impl Answer {
    pub(crate) fn encode(self) -> Bytes {
        Bytes::from_owner(Lent(self, |answer| match answer {
            Self::Partial(partial) => partial.as_bytes(),
            Self::Logits(logits) => bytemuck::cast_slice(logits.values()),
        }))
    }

    /// Reads the answer to `work`, which must have `width` values for each row.
    pub(crate) fn decode(work: &Work, width: usize, payload: &[u8]) -> Result<Self> {
        let (found, due) = (payload.len(), work.rows().count() * width * size_of::<f32>());
        if found != due {
            return Err(malformed(format!("an answer of {found} bytes, where {due} were due")));
        }
        Ok(match work {
            Work::Partial { .. } => Self::Partial(Partial::from_bytes(width, payload)?),
            Work::Logits { .. } => {
                Self::Logits(Rows::new(width, bytemuck::pod_collect_to_vec(payload))?)
            }
        })
    }
}
