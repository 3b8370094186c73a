//! Rows in 16 bits, for the wire. Each is scaled by a power of two to fill f16's range, so a value
//! keeps 11 bits unless it is a hundred million times smaller than its row's largest.

use half::{f16, slice::HalfFloatSliceExt};

use super::{Partial, Rows};
use crate::error::{Result, expect_size};

/// A row's largest value is brought to between this and twice as much.
const TOP: f32 = 16384.0;

/// The places that a row's scale takes before its values.
const SCALE: usize = size_of::<f32>() / size_of::<f16>();

#[doc(hidden)]
impl Rows {
    /// The size of one row of `width` from [`Rows::to_halves`].
    pub const fn halves_bytes(width: usize) -> usize {
        width.saturating_add(SCALE).saturating_mul(size_of::<f16>())
    }

    /// Each row's scale, then its values as f16.
    pub fn to_halves(&self) -> Vec<f16> {
        let mut all = vec![f16::ZERO; self.count() * (SCALE + self.width())];
        let mut scaled = vec![0.0; self.width()];
        for (row, halves) in self.iter().zip(all.chunks_mut(SCALE + self.width())) {
            let exponent = row.iter().map(|value| value.to_bits() & 0x7f80_0000).max();
            let scale = (f32::from_bits(exponent.unwrap_or(0)) / TOP).max(f32::MIN_POSITIVE);
            let (head, values) = halves.split_at_mut(SCALE);
            head.copy_from_slice(&bytemuck::cast::<f32, [f16; SCALE]>(scale));
            let factor = scale.recip();
            scaled
                .iter_mut()
                .zip(row)
                .for_each(|(scaled, value)| *scaled = value * factor);
            values.convert_from_f32_slice(&scaled);
        }
        all
    }

    /// Takes back rows of `width` that travelled as the bytes of [`Rows::to_halves`].
    pub fn from_halves(width: usize, bytes: &[u8]) -> Result<Self> {
        let row_bytes = Self::halves_bytes(width);
        expect_size(
            "the number of stray bytes in some rows",
            bytes.len() % row_bytes,
            0,
        )?;
        let mut rows = Self::new(width, vec![0.0; bytes.len() / row_bytes * width])?;
        for (row, bytes) in rows
            .values_mut()
            .chunks_mut(width)
            .zip(bytes.chunks(row_bytes))
        {
            let (scale, values) = bytes.split_at(size_of::<f32>());
            let scale: f32 = bytemuck::pod_read_unaligned(scale);
            bytemuck::pod_collect_to_vec::<u8, f16>(values).convert_to_f32_slice(row);
            row.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(rows)
    }
}

#[doc(hidden)]
impl Partial {
    /// As [`Rows::to_halves`].
    pub fn to_halves(&self) -> Vec<f16> {
        self.0.to_halves()
    }

    /// As [`Rows::from_halves`].
    pub fn from_halves(width: usize, bytes: &[u8]) -> Result<Self> {
        Rows::from_halves(width, bytes).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(rows: &Rows) -> Rows {
        Rows::from_halves(rows.width(), bytemuck::cast_slice(&rows.to_halves())).unwrap()
    }

    #[test]
    fn rows_of_any_size_keep_eleven_bits() {
        let sizes = [0.0, 1e-30, 1.0, 7e4, 1e38];
        let values = sizes
            .iter()
            .flat_map(|size| [1.999_99, -1.234_567, 3e-8].map(|it| it * size));
        let rows = Rows::new(3, values.collect()).unwrap();
        for (found, value) in round_trip(&rows).values().iter().zip(rows.values()) {
            assert!(
                (found - value).abs() <= value.abs() / 2048.0,
                "{found} for {value}"
            );
        }
    }

    #[test]
    fn what_is_no_number_stays_none_and_stray_bytes_are_refused() {
        let rows = Rows::new(2, vec![f32::NAN, 1.0, 1.0, f32::INFINITY]).unwrap();
        assert!(
            round_trip(&rows)
                .iter()
                .all(|row| row.iter().any(|value| !value.is_finite()))
        );
        assert!(Rows::from_halves(2, &[0; 9]).is_err() && Rows::from_halves(0, &[0; 4]).is_err());
    }
}
