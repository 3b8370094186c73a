//! Reads a GGUF header in order. Every count is checked before anything is allocated for it.

use std::{
    io::{BufReader, Read},
    sync::Arc,
};

use crate::{
    checkpoint::{file::DataFile, unreadable},
    error::Result,
};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
/// The largest vocabularies take 20 MB.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// Keys or tensors in one file. Published files have a few thousand.
const MAX_ENTRIES: u64 = 1 << 18;
/// The shortest key with a value; a tensor's entry is longer.
const ENTRY_BYTES: u64 = 13;

pub(super) struct Cursor<'a> {
    pub file: &'a Arc<DataFile>,
    pub position: u64,
    reader: BufReader<Box<dyn Read + 'a>>,
}

impl<'a> Cursor<'a> {
    /// A cursor at the count of keys, and the count of tensors that comes before it.
    pub(super) fn open(file: &'a Arc<DataFile>) -> Result<(Self, usize)> {
        Self::over(file, Box::new(file.handle()?))
    }

    /// The same for a file whose bytes come from `reader`.
    pub(super) fn over(
        file: &'a Arc<DataFile>,
        reader: Box<dyn Read + 'a>,
    ) -> Result<(Self, usize)> {
        let mut cursor = Self {
            file,
            position: 0,
            reader: BufReader::new(reader),
        };
        let start: [u8; 8] = cursor.array()?;
        file.refuse_pointer(start)?;
        if !start.starts_with(MAGIC) {
            return Err(file.fault("it is not a GGUF file"));
        }
        let version = u64::from_le_bytes(start) >> 32;
        if !matches!(version, 2 | 3) {
            let problem = "only little-endian files of versions 2 and 3 can be read";
            return Err(file.fault(format!("its GGUF version is {version}, but {problem}")));
        }
        let tensors = cursor.entries("its table of tensors")?;
        Ok((cursor, tensors))
    }

    /// A count of keys or tensors.
    pub(super) fn entries(&mut self, what: &str) -> Result<usize> {
        self.count(ENTRY_BYTES, MAX_ENTRIES, what)
    }

    /// A count of items that take at least `item_bytes` each, and must fit in the file.
    pub(super) fn count(&mut self, item_bytes: u64, limit: u64, what: &str) -> Result<usize> {
        let count = self.u64()?;
        let length = count.saturating_mul(item_bytes);
        self.file.expect(self.position, length, what)?;
        if count > limit || self.position + length > MAX_HEADER_BYTES {
            return Err(self.file.fault(format!(
                "the header is damaged or too large: {what} would have {count} entries"
            )));
        }
        Ok(count as usize)
    }

    pub(super) fn bytes(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub(super) fn string(&mut self) -> Result<String> {
        let length = self.count(1, MAX_HEADER_BYTES, "a string in its header")?;
        Ok(String::from_utf8_lossy(&self.bytes(length)?).into_owned())
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.file
            .expect(self.position, bytes.len() as u64, "its header")?;
        self.position += bytes.len() as u64;
        self.reader
            .read_exact(bytes)
            .map_err(unreadable(&self.file.path))
    }
}
