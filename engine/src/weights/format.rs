//! The ways in which a row of weights can be stored.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// How a matrix stores its values: as floats, or in GGUF's quantised blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(non_camel_case_types, missing_docs, reason = "GGUF's own names say it all")]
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
}

impl Format {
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

    /// Decodes whole blocks into `values`.
    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            values.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, from)| *to = read(*from));
        }
        match self {
            Self::F32 => each(bytes, values, f32::from_le_bytes),
            Self::F16 => each(bytes, values, |raw| f16::from_le_bytes(raw).to_f32()),
            Self::BF16 => each(bytes, values, |raw| bf16::from_le_bytes(raw).to_f32()),
            _ => unimplemented!("no checkpoint reader yields {self:?} yet"),
        }
    }

    /// Encodes whole blocks of `values`.
    pub(crate) fn encode(self, values: &[f32]) -> crate::Result<Vec<u8>> {
        let values = values.iter().copied();
        match self {
            Self::F32 => Ok(values.flat_map(f32::to_le_bytes).collect()),
            Self::F16 => Ok(values.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect()),
            Self::BF16 => Ok(values.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect()),
            _ => Err(crate::Error::Unsupported(format!("cannot quantise to {self:?}"))),
        }
    }
}
