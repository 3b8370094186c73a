//! The weight formats. Each is one file in `shaders/formats` and one line here.

use std::{fmt, ops::Range};

use super::CHUNK;
use super::shaders;
use crate::weights::Format;

/// Each with its shader, and the byte of a block at which its planes of 16 bytes begin.
const FORMATS: &[(Format, &str, usize)] = &[
    (Format::F32, shaders!("formats/f32"), 0),
    (Format::F16, shaders!("formats/f16"), 0),
    (Format::BF16, shaders!("formats/bf16"), 0),
    (Format::Q8_0, shaders!("formats/q8_0"), 2),
    (Format::Q4_0, shaders!("formats/q4_0"), 2),
    (Format::Q4_1, shaders!("formats/q4_1"), 4),
    (Format::Q5_0, shaders!("formats/q5_0"), 6),
    (Format::Q5_1, shaders!("formats/q5_1"), 8),
    (Format::Q2_K, shaders!("formats/q2_k"), 0),
    (Format::Q3_K, shaders!("formats/q3_k"), 0),
    (Format::Q4_K, shaders!("formats/q4_k"), 0),
    (Format::Q5_K, shaders!("formats/q5_k"), 0),
    (Format::Q6_K, shaders!("formats/q6_k"), 0),
    (Format::IQ4_NL, shaders!("formats/iq4_nl"), 2),
    (Format::IQ4_XS, shaders!("formats/iq4_xs"), 8),
    (Format::MXFP4, shaders!("formats/mxfp4"), 1),
    (Format::IQ3_S, shaders!("formats/iq3_s"), 2),
    (Format::IQ3_XXS, shaders!("formats/iq3_xxs"), 2),
    (Format::IQ2_S, shaders!("formats/iq2_s"), 2),
    (Format::IQ2_XS, shaders!("formats/iq2_xs"), 2),
    (Format::IQ2_XXS, shaders!("formats/iq2_xxs"), 2),
    (Format::IQ1_S, shaders!("formats/iq1_s"), 2),
    (Format::IQ1_M, shaders!("formats/iq1_m"), 0),
    (Format::Q2_0, shaders!("formats/q2_0"), 2),
    (Format::NVFP4, shaders!("formats/nvfp4"), 4),
    (Format::NVFP4_SCALED, shaders!("formats/nvfp4_scaled"), 8),
    (Format::FP8, shaders!("formats/fp8"), 4),
];

/// How a format's block is taken apart on the GPU. Floats count as blocks of one chunk.
#[derive(Clone)]
pub(in crate::gpu) struct Layout {
    /// What shaders call the format.
    pub id: u32,
    pub values: usize,
    /// The bytes that are read 16 at a time.
    pub planes: Range<usize>,
    /// How many others there are, before and after them.
    pub rest: usize,
}

impl Layout {
    pub(in crate::gpu) fn of(format: Format) -> Self {
        let id = FORMATS
            .iter()
            .position(|entry| entry.0 == format)
            .expect("every format is listed");
        let values = format.block_values().max(CHUNK);
        let (bytes, first) = (format.bytes(values), FORMATS[id].2);
        let (planes, rest) = (first..first + bytes / 16 * 16, bytes % 16);
        Self {
            id: id as u32,
            values,
            planes,
            rest,
        }
    }
}

/// A set of formats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::gpu) struct Formats(u32);

impl FromIterator<Format> for Formats {
    fn from_iter<I: IntoIterator<Item = Format>>(formats: I) -> Self {
        Self::of_ids(formats.into_iter().map(|format| Layout::of(format).id))
    }
}

impl Formats {
    pub(in crate::gpu) fn of_ids(ids: impl Iterator<Item = u32>) -> Self {
        Self(ids.fold(0, |set, id| set | 1 << id))
    }

    /// Whether rounding to f16, as tiled products do, would lose what someone chose to store.
    pub(in crate::gpu) fn need_full_precision(self) -> bool {
        self.members().any(|(format, _)| format == Format::F32)
    }

    /// Whether a thread holds at most six words for each chunk that it has fetched.
    pub(in crate::gpu) fn are_compact(self) -> bool {
        let is_small = |format: Format| format.block_values() == CHUNK && format.bytes(CHUNK) <= 24;
        self.members().all(|(format, _)| format == Format::Q4_K)
            || self.members().all(|(format, _)| is_small(format))
    }

    /// Whether an even chunk and the next are fetched as the very same bytes.
    pub(in crate::gpu) fn pair_chunks(self) -> bool {
        self.members()
            .all(|(format, _)| matches!(format, Format::Q4_K | Format::Q5_K))
    }

    /// Whether any of them reads the buffer of grids.
    pub(super) fn need_grids(self) -> bool {
        self.members().any(|(_, source)| source.contains("_GRID"))
    }

    fn members(self) -> impl Iterator<Item = (Format, &'static str)> {
        let members = FORMATS
            .iter()
            .enumerate()
            .filter(move |(id, _)| self.0 >> id & 1 == 1);
        members.map(|(_, &(format, source, _))| (format, source))
    }

    /// The WGSL that reads a bank of these formats. With one format there is no branch.
    pub(super) fn source(self) -> String {
        let mut source = shaders!("library/bank").to_string();
        let (mut fetch, mut decode) = (String::new(), String::new());
        let mut members = self.members().peekable();
        while let Some((format, own)) = members.next() {
            let Layout {
                id,
                values,
                planes,
                rest,
            } = Layout::of(format);
            let (parts, planes) = (values / CHUNK, planes.len() / 16);
            let name = format!("{format:?}").to_lowercase();
            let guard = members
                .peek()
                .map(|_| format!("if line.matrix.format == {id}u"));
            let guard = guard.unwrap_or_default();
            let block = format!("block_at(line, chunk, {parts}u, {planes}u, {rest}u)");
            fetch += &format!("{guard} {{ return {name}_fetch({block}, chunk % {parts}u); }}\n");
            decode += &format!(
                "{guard} {{ return convert({name}_decode(packed, chunk % {parts}u), operand); }}\n"
            );
            source += own;
        }
        source += &format!("fn fetch(line: Line, chunk: u32) -> Packed {{\n{fetch}}}\n");
        source
            + &format!(
                "fn decode(line: Line, packed: Packed, chunk: u32, operand: Operand) -> Decoded {{\n{decode}}}\n"
            )
    }
}

impl fmt::Display for Formats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.members()
            .try_for_each(|(format, _)| write!(f, " {format:?}"))
    }
}
