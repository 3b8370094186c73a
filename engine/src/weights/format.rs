//! The ways in which a row of weights can be stored.

use std::{fmt, str::FromStr};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::codecs::{blocks32, blocks256, float8, grids, quantizers, tables};
use crate::error::{Error, Result};

/// How a matrix stores its values: as floats, or in GGUF's quantised blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(
    non_camel_case_types,
    missing_docs,
    reason = "GGUF's own names say it all"
)]
#[non_exhaustive]
pub enum Format {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    IQ3_S,
    IQ3_XXS,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ1_S,
    IQ1_M,
    Q2_0,
    NVFP4,
    /// NVFP4 from a file that also scales each whole matrix: that f32 leads every block.
    NVFP4_SCALED,
    /// An f32 scale, then 128 floats of 8 bits (E4M3). Safetensors keep the scales apart.
    FP8,
}

impl Format {
    /// Every format, in order.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
        Self::IQ3_S,
        Self::IQ3_XXS,
        Self::IQ2_S,
        Self::IQ2_XS,
        Self::IQ2_XXS,
        Self::IQ1_S,
        Self::IQ1_M,
        Self::Q2_0,
        Self::NVFP4,
        Self::NVFP4_SCALED,
        Self::FP8,
    ];

    /// Values and bytes in one block.
    const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q8_0 => (32, 34),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
            Self::MXFP4 => (32, 17),
            Self::IQ3_S => (256, 110),
            Self::IQ3_XXS => (256, 98),
            Self::IQ2_S => (256, 82),
            Self::IQ2_XS => (256, 74),
            Self::IQ2_XXS => (256, 66),
            Self::IQ1_S => (256, 50),
            Self::IQ1_M => (256, 56),
            Self::Q2_0 => (64, 18),
            Self::NVFP4 => (64, 36),
            Self::NVFP4_SCALED => (64, 40),
            Self::FP8 => (128, 132),
        }
    }

    /// How many values share a block. A row can be cut only between blocks.
    pub const fn block_values(self) -> usize {
        self.block().0
    }

    /// The size of `values` values, which must be whole blocks.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block().0 * self.block().1
    }

    /// Whether each value is stored by itself.
    pub(crate) const fn is_float(self) -> bool {
        self.block_values() == 1
    }

    /// Decodes whole blocks into `values`.
    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::F32 => each(bytes, values, |raw, [to]| *to = f32::from_le_bytes(*raw)),
            Self::F16 => each(bytes, values, |raw, [to]| {
                *to = f16::from_le_bytes(*raw).into()
            }),
            Self::BF16 => each(bytes, values, |raw, [to]| {
                *to = bf16::from_le_bytes(*raw).into()
            }),
            Self::Q8_0 => each(bytes, values, blocks32::q8_0),
            Self::Q4_0 => each(bytes, values, blocks32::q4_0),
            Self::Q4_1 => each(bytes, values, blocks32::q4_1),
            Self::Q5_0 => each(bytes, values, blocks32::q5_0),
            Self::Q5_1 => each(bytes, values, blocks32::q5_1),
            Self::Q2_K => each(bytes, values, blocks256::q2_k),
            Self::Q3_K => each(bytes, values, blocks256::q3_k),
            Self::Q4_K => each(bytes, values, blocks256::q4_k),
            Self::Q5_K => each(bytes, values, blocks256::q5_k),
            Self::Q6_K => each(bytes, values, blocks256::q6_k),
            Self::IQ4_NL => each(bytes, values, tables::iq4_nl),
            Self::IQ4_XS => each(bytes, values, tables::iq4_xs),
            Self::MXFP4 => each(bytes, values, tables::mxfp4),
            Self::IQ3_S => each(bytes, values, grids::iq3_s),
            Self::IQ3_XXS => each(bytes, values, grids::iq3_xxs),
            Self::IQ2_S => each(bytes, values, grids::iq2_s),
            Self::IQ2_XS => each(bytes, values, grids::iq2_xs),
            Self::IQ2_XXS => each(bytes, values, grids::iq2_xxs),
            Self::IQ1_S => each(bytes, values, grids::iq1_s),
            Self::IQ1_M => each(bytes, values, grids::iq1_m),
            Self::Q2_0 => each(bytes, values, blocks32::q2_0),
            Self::NVFP4 => each(bytes, values, float8::nvfp4),
            Self::NVFP4_SCALED => each(bytes, values, float8::nvfp4_scaled),
            Self::FP8 => each(bytes, values, float8::fp8),
        }
    }

    /// Encodes whole blocks of `values`.
    pub(crate) fn encode(self, values: &[f32]) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes(values.len())];
        match self {
            Self::F32 => each(values, &mut bytes, |[x], to| *to = x.to_le_bytes()),
            Self::F16 => each(values, &mut bytes, |[x], to| {
                *to = f16::from_f32(*x).to_le_bytes()
            }),
            Self::BF16 => each(values, &mut bytes, |[x], to| {
                *to = bf16::from_f32(*x).to_le_bytes()
            }),
            Self::Q8_0 => each(values, &mut bytes, quantizers::q8_0),
            Self::Q4_0 => each(values, &mut bytes, quantizers::q4_0),
            Self::Q4_K => each(values, &mut bytes, quantizers::q4_k),
            _ => {
                return Err(Error::Unsupported(format!(
                    "cannot quantise to {self}: choose Q8_0, Q4_0 or Q4_K, or load a GGUF file \
                     that is already in {self}"
                )));
            }
        }
        Ok(bytes)
    }
}

/// Converts each block of `from` into a block of `to`.
fn each<A, B, const M: usize, const N: usize>(
    from: &[A],
    to: &mut [B],
    convert: impl Fn(&[A; M], &mut [B; N]),
) {
    from.as_chunks()
        .0
        .iter()
        .zip(to.as_chunks_mut().0)
        .for_each(|(from, to)| convert(from, to));
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl FromStr for Format {
    type Err = Error;

    /// Reads a format's name, in either case.
    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL
            .iter()
            .find(|format| format.to_string().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            Error::Input(format!(
                "{name:?} is not a weight format; there are {:?}",
                Self::ALL
            ))
        })
    }
}
