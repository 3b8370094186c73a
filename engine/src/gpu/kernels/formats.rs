//! The weight formats. Each is one file in `shaders/formats` and one line here.

use std::{fmt, ops::Range};

use super::shaders;
use crate::{gpu::work::CHUNK, weights::Format};

/// The end of a block at which lie the bytes that fill no plane of 16.
#[derive(Clone, Copy)]
enum Rest {
    First,
    Last,
}

const FORMATS: &[(Format, &str, Rest)] = &[
    (Format::F32, shaders!("formats/f32"), Rest::Last),
    (Format::F16, shaders!("formats/f16"), Rest::Last),
    (Format::BF16, shaders!("formats/bf16"), Rest::Last),
    (Format::Q8_0, shaders!("formats/q8_0"), Rest::First),
    (Format::Q4_0, shaders!("formats/q4_0"), Rest::First),
    (Format::Q4_1, shaders!("formats/q4_1"), Rest::First),
    (Format::Q5_0, shaders!("formats/q5_0"), Rest::First),
    (Format::Q5_1, shaders!("formats/q5_1"), Rest::First),
    (Format::Q2_K, shaders!("formats/q2_k"), Rest::Last),
    (Format::Q3_K, shaders!("formats/q3_k"), Rest::Last),
    (Format::Q4_K, shaders!("formats/q4_k"), Rest::Last),
    (Format::Q5_K, shaders!("formats/q5_k"), Rest::Last),
    (Format::Q6_K, shaders!("formats/q6_k"), Rest::Last),
    (Format::IQ4_NL, shaders!("formats/iq4_nl"), Rest::First),
    (Format::IQ4_XS, shaders!("formats/iq4_xs"), Rest::First),
    (Format::MXFP4, shaders!("formats/mxfp4"), Rest::First),
];

/// How a format's block is taken apart on the GPU. Floats count as blocks of one chunk.
#[derive(Clone)]
pub(in crate::gpu) struct Layout {
    /// What shaders call the format.
    pub id: u32,
    pub values: usize,
    /// The bytes that are read 16 at a time.
    pub planes: Range<usize>,
    /// The others.
    pub rest: Range<usize>,
}

impl Layout {
    pub(in crate::gpu) fn of(format: Format) -> Self {
        let id = FORMATS
            .iter()
            .position(|entry| entry.0 == format)
            .expect("every format is listed");
        let values = format.block_values().max(CHUNK);
        let (bytes, spare) = (format.bytes(values), format.bytes(values) % 16);
        let (planes, rest) = match FORMATS[id].2 {
            Rest::First => (spare..bytes, 0..spare),
            Rest::Last => (0..bytes - spare, bytes - spare..bytes),
        };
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
            let (parts, planes, rest) = (values / CHUNK, planes.len() / 16, rest.len());
            let name = format!("{format:?}").to_lowercase();
            let guard = members
                .peek()
                .map(|_| format!("if line.matrix.format == {id}u"));
            let guard = guard.unwrap_or_default();
            let block = format!("block_at(line, chunk, {parts}u, {planes}u, {rest}u)");
            fetch += &format!("{guard} {{ return {name}_fetch({block}, chunk % {parts}u); }}\n");
            decode += &format!("{guard} {{ return {name}_decode(packed, chunk % {parts}u); }}\n");
            source += own;
        }
        source += &format!("fn fetch(line: Line, chunk: u32) -> Packed {{\n{fetch}}}\n");
        source
            + &format!(
                "fn decode(line: Line, packed: Packed, chunk: u32) -> Chunk {{\n{decode}}}\n"
            )
    }
}

impl fmt::Display for Formats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.members()
            .try_for_each(|(format, _)| write!(f, " {format:?}"))
    }
}
