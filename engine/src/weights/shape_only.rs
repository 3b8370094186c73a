//! Serialises a linear without its matrix's bytes, which travel apart. A field asks for it with
//! `#[serde(with = "shape_only")]`.

use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Format, Linear, Matrix, matrix::row_bytes};
use crate::error::Error;

/// Rows or columns: far more than any model has, and few enough that no size overflows.
const MAX_SIDE: usize = 1 << 24;

#[derive(Serialize, Deserialize)]
struct Described {
    format: Format,
    rows: usize,
    columns: usize,
    bias: Option<Vec<f32>>,
}

pub(crate) fn serialize<S: Serializer>(linear: &Linear, to: S) -> Result<S::Ok, S::Error> {
    let described = Described {
        format: linear.weight.format(),
        rows: linear.weight.rows(),
        columns: linear.weight.columns(),
        bias: linear.bias.clone(),
    };
    described.serialize(to)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Linear, D::Error> {
    let Described {
        format,
        rows,
        columns,
        bias,
    } = Described::deserialize(from)?;
    if !(1..=MAX_SIDE).contains(&rows) || !(1..=MAX_SIDE).contains(&columns) {
        return Err(de::Error::custom(format!(
            "a matrix has 1 to {MAX_SIDE} rows and columns, not {rows} by {columns}"
        )));
    }
    row_bytes(format, columns).map_err(de::Error::custom)?;
    let weight = unreadable(format, rows, columns);
    Ok(Linear { weight, bias })
}

/// The same for a linear that may be absent.
pub(crate) mod optional {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Linear;

    #[derive(Serialize, Deserialize)]
    struct Present(#[serde(with = "super")] Linear);

    pub(crate) fn serialize<S: Serializer>(
        linear: &Option<Linear>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        linear.clone().map(Present).serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Linear>, D::Error> {
        Ok(Option::deserialize(from)?.map(|Present(linear)| linear))
    }
}

fn unreadable(format: Format, rows: usize, columns: usize) -> Matrix {
    let refuse = |_: Range<usize>, _: Range<usize>| {
        Err(Error::Input(
            "a matrix cannot be read: only its shape is known here".into(),
        ))
    };
    Matrix::from_source(format, rows, columns, refuse)
}

impl Linear {
    /// Lets go of the matrix's bytes, and keeps its shape and the bias.
    pub(crate) fn forget_weights(&mut self) {
        let weight = &self.weight;
        self.weight = unreadable(weight.format(), weight.rows(), weight.columns());
    }
}
