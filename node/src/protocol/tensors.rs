//! Rows, routes and partials, and their raw bytes on the wire.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use partita_engine::{ExpertLayer, Format, Partial, Route, Routes, Rows};
use serde::{Deserialize, Serialize};

use super::{HoldingId, Order, Task, Ticket, malformed};
use crate::{Result, limits::SMALL_ROWS};

/// What one rank computes in one exchange.
#[derive(Clone, Debug)]
pub(crate) enum Work {
    Partial {
        parcels: Vec<HoldingId>,
        rows: Arc<Rows>,
        routes: Arc<Routes>,
        precision: Precision,
    },
    Logits {
        head: HoldingId,
        rows: Arc<Rows>,
    },
}

#[derive(Debug)]
pub(crate) enum Answer {
    Partial(Partial),
    Logits(Rows),
}

/// How rows and their partials travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Precision {
    Full,
    /// In 16 bits, which lose less than the weights' own rounding has.
    Half,
}

impl Precision {
    /// For a model's step. A few rows take no longer whole, and F32 weights were chosen as exact.
    pub(crate) fn of_step(layer: &ExpertLayer, rows: usize) -> Self {
        let exact = layer.experts()[0].up.weight.format() == Format::F32;
        if exact || rows <= SMALL_ROWS {
            Self::Full
        } else {
            Self::Half
        }
    }

    pub(crate) fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::Full => width.saturating_mul(size_of::<f32>()),
            Self::Half => Rows::halves_bytes(width),
        }
    }
}

/// Lets QUIC send values from where they lie.
struct Lent<T>(T, fn(&T) -> &[u8]);

impl<T> AsRef<[u8]> for Lent<T> {
    fn as_ref(&self) -> &[u8] {
        self.1(&self.0)
    }
}

fn lend<T: Pod + Send>(values: Vec<T>) -> Bytes {
    Bytes::from_owner(Lent(values, |values| bytemuck::cast_slice(values)))
}

impl Work {
    pub(crate) fn rows(&self) -> &Arc<Rows> {
        let (Self::Partial { rows, .. } | Self::Logits { rows, .. }) = self;
        rows
    }

    pub(crate) fn precision(&self) -> Precision {
        if let Self::Partial { precision, .. } = self {
            *precision
        } else {
            Precision::Full
        }
    }

    pub(crate) fn encode(self, ticket: Ticket) -> (Order, Vec<Bytes>) {
        let (width, rows) = (self.rows().width(), self.rows().count());
        let whole = Lent(self.rows().clone(), |rows| {
            bytemuck::cast_slice(rows.values())
        });
        let mut payload = vec![match self.precision() {
            Precision::Full => Bytes::from_owner(whole),
            Precision::Half => lend(self.rows().to_halves()),
        }];
        let task = match self {
            Self::Logits { head, .. } => Task::Logits { head },
            Self::Partial {
                parcels,
                routes,
                precision,
                ..
            } => {
                payload.push(lend(routes.all().to_vec()));
                Task::Partial {
                    parcels,
                    routes_per_row: routes.per_row(),
                    precision,
                }
            }
        };
        (
            Order::Compute {
                ticket,
                width,
                rows,
                task,
            },
            payload,
        )
    }

    pub(crate) fn decode(width: usize, rows: usize, task: Task, payload: &[u8]) -> Result<Self> {
        let precision = if let Task::Partial { precision, .. } = task {
            precision
        } else {
            Precision::Full
        };
        let (values, routes) = (payload
            .split_at_checked(precision.row_bytes(width).saturating_mul(rows)))
        .filter(|(_, routes)| routes.len().is_multiple_of(size_of::<Route>()))
        .ok_or_else(|| malformed("its payload is not the rows that it announces"))?;
        let rows = Arc::new(match precision {
            Precision::Full => Rows::new(width, bytemuck::pod_collect_to_vec(values))?,
            Precision::Half => Rows::from_halves(width, values)?,
        });
        Ok(match task {
            Task::Logits { head } => Self::Logits { head, rows },
            Task::Partial {
                parcels,
                routes_per_row,
                ..
            } => {
                let routes = Routes::new(routes_per_row, bytemuck::pod_collect_to_vec(routes))?;
                Self::Partial {
                    parcels,
                    rows,
                    routes: Arc::new(routes),
                    precision,
                }
            }
        })
    }
}

impl Answer {
    pub(crate) fn encode(self, precision: Precision) -> Bytes {
        match (self, precision) {
            (Self::Logits(logits), _) => lend(logits.into_values()),
            (Self::Partial(partial), Precision::Half) => lend(partial.to_halves()),
            (Self::Partial(partial), Precision::Full) => {
                Bytes::from_owner(Lent(partial, Partial::as_bytes))
            }
        }
    }

    /// Reads the answer to `work`, which must have `width` values for each row.
    pub(crate) fn decode(work: &Work, width: usize, payload: &[u8]) -> Result<Self> {
        let (found, due) = (
            payload.len(),
            work.rows().count() * work.precision().row_bytes(width),
        );
        if found != due {
            return Err(malformed(format!(
                "an answer of {found} bytes, where {due} were due"
            )));
        }
        Ok(match (work, work.precision()) {
            (Work::Logits { .. }, _) => {
                Self::Logits(Rows::new(width, bytemuck::pod_collect_to_vec(payload))?)
            }
            (_, Precision::Full) => Self::Partial(Partial::from_bytes(width, payload)?),
            (_, Precision::Half) => Self::Partial(Partial::from_halves(width, payload)?),
        })
    }
}
