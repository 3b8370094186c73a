//! Rows, partials and routes in a message. Within a process they are neither copied nor rounded.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use bytes::Bytes;
use partita_engine::{Format, Partial, Route, Routes, Rows, Workload};
use serde::{Deserialize, Serialize};

use super::malformed;
use crate::{Result, limits::SMALL_ROWS};

/// How rows and partials travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Precision {
    Full,
    /// In 16 bits, which lose less than the weights' own rounding has.
    Half,
}

impl Precision {
    /// Whether rows always travel in full precision, so that F32 weights keep their accuracy.
    pub(crate) fn is_exact(workload: &Workload) -> bool {
        workload.typical_format() == Format::F32
    }

    /// For `rows` rows to one rank. A few travel as quickly in full precision.
    pub(crate) fn of_rows(exact: bool, rows: usize) -> Self {
        if exact || rows <= SMALL_ROWS {
            Self::Full
        } else {
            Self::Half
        }
    }

    /// For an all-reduce, where even one row goes to every member.
    pub(crate) fn of_all_reduce(exact: bool) -> Self {
        if exact { Self::Full } else { Self::Half }
    }

    pub(crate) fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::Full => width.saturating_mul(size_of::<f32>()),
            Self::Half => Rows::halves_bytes(width),
        }
    }
}

/// `count` rows of `width` values, or the bytes that they travel as.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(bound = "")]
pub(crate) struct Tensor<T> {
    count: usize,
    width: usize,
    precision: Precision,
    #[serde(skip, default = "Content::missing")]
    content: Content<T>,
}

#[derive(Clone, Debug)]
enum Content<T> {
    Value(Arc<T>),
    Encoded(Bytes),
}

impl<T> Content<T> {
    fn missing() -> Self {
        Self::Encoded(Bytes::new())
    }
}

impl<T: Values> Tensor<T> {
    /// It is rounded to `precision` only if it crosses a link.
    pub(crate) fn new(value: impl Into<Arc<T>>, precision: Precision) -> Self {
        let value = value.into();
        let (count, width) = (value.count(), value.width());
        Self {
            count,
            width,
            precision,
            content: Content::Value(value),
        }
    }

    /// Rounds it now, so that every recipient reads the same values, near or far.
    pub(crate) fn rounded(mut self) -> Self {
        self.content = Content::Encoded(self.bytes());
        self
    }

    pub(crate) fn precision(&self) -> Precision {
        self.precision
    }

    pub(crate) fn decode(self) -> Result<Arc<T>> {
        match self.content {
            Content::Value(value) => Ok(value),
            Content::Encoded(bytes) => Ok(T::decode(self.width, self.precision, &bytes)?.into()),
        }
    }

    /// Its values, which must be `count` rows of `width`.
    pub(crate) fn expect(self, count: usize, width: usize) -> Result<T> {
        if (self.count, self.width) != (count, width) {
            return Err(malformed(format!(
                "it has {} rows of {}, where {count} of {width} were due",
                self.count, self.width
            )));
        }
        self.decode().map(Arc::unwrap_or_clone)
    }
}

/// A tensor of any kind, as a part of a frame's payload.
pub(super) trait Payload {
    fn bytes(&self) -> Bytes;

    /// The size of its bytes, unless its shape is absurd.
    fn length(&self) -> Option<usize>;

    fn fill(&mut self, bytes: Bytes);
}

impl<T: Values> Payload for Tensor<T> {
    fn bytes(&self) -> Bytes {
        match &self.content {
            Content::Value(value) => value.clone().encode(self.precision),
            Content::Encoded(bytes) => bytes.clone(),
        }
    }

    fn length(&self) -> Option<usize> {
        let row_bytes = T::row_bytes(self.width, self.precision);
        row_bytes.checked_mul(self.count).filter(|_| self.width > 0)
    }

    fn fill(&mut self, bytes: Bytes) {
        self.content = Content::Encoded(bytes);
    }
}

/// What a [`Tensor`] can hold.
pub(crate) trait Values: Clone + Send + Sync + 'static {
    fn count(&self) -> usize;

    fn width(&self) -> usize;

    fn row_bytes(width: usize, precision: Precision) -> usize {
        precision.row_bytes(width)
    }

    fn encode(self: Arc<Self>, precision: Precision) -> Bytes;

    fn decode(width: usize, precision: Precision, bytes: &[u8]) -> partita_engine::Result<Self>;
}

/// Lets QUIC send values from where they lie.
struct Borrowed<T>(T, fn(&T) -> &[u8]);

impl<T> AsRef<[u8]> for Borrowed<T> {
    fn as_ref(&self) -> &[u8] {
        self.1(&self.0)
    }
}

fn into_bytes<T: Pod + Send>(values: Vec<T>) -> Bytes {
    Bytes::from_owner(Borrowed(values, |values| cast_slice(values)))
}

impl Values for Rows {
    fn count(&self) -> usize {
        self.count()
    }

    fn width(&self) -> usize {
        self.width()
    }

    fn encode(self: Arc<Self>, precision: Precision) -> Bytes {
        match precision {
            Precision::Full => Bytes::from_owner(Borrowed(self, |rows| cast_slice(rows.values()))),
            Precision::Half => into_bytes(self.to_halves()),
        }
    }

    fn decode(width: usize, precision: Precision, bytes: &[u8]) -> partita_engine::Result<Self> {
        match precision {
            Precision::Full => Self::new(width, pod_collect_to_vec(bytes)),
            Precision::Half => Self::from_halves(width, bytes),
        }
    }
}

impl Values for Partial {
    fn count(&self) -> usize {
        self.count()
    }

    fn width(&self) -> usize {
        self.width()
    }

    fn encode(self: Arc<Self>, precision: Precision) -> Bytes {
        match precision {
            Precision::Full => Bytes::from_owner(Borrowed(self, |partial| partial.as_bytes())),
            Precision::Half => into_bytes(self.to_halves()),
        }
    }

    fn decode(width: usize, precision: Precision, bytes: &[u8]) -> partita_engine::Result<Self> {
        match precision {
            Precision::Full => Self::from_bytes(width, bytes),
            Precision::Half => Self::from_halves(width, bytes),
        }
    }
}

impl Values for Routes {
    fn count(&self) -> usize {
        self.count()
    }

    fn width(&self) -> usize {
        self.per_row()
    }

    fn row_bytes(width: usize, _: Precision) -> usize {
        width.saturating_mul(size_of::<Route>())
    }

    fn encode(self: Arc<Self>, _: Precision) -> Bytes {
        Bytes::from_owner(Borrowed(self, |routes| cast_slice(routes.all())))
    }

    fn decode(width: usize, _: Precision, bytes: &[u8]) -> partita_engine::Result<Self> {
        Self::new(width, pod_collect_to_vec(bytes))
    }
}
