//! One tensor in a file, whatever the container.

use std::{collections::BTreeMap, sync::Arc};

use super::file::{DataFile, StoredRows};
use crate::{error::Result, weights::Format};

/// Every tensor of a checkpoint, by name.
pub(super) type Tensors = BTreeMap<String, Tensor>;

/// A tensor whose extent has been checked against its file's length.
pub(super) struct Tensor {
    pub file: Arc<DataFile>,
    pub offset: u64,
    /// The outermost axis first.
    pub shape: Vec<usize>,
    /// How it is stored, or the name of a type that is no [`Format`].
    pub format: Result<Format, String>,
}

impl Tensor {
    pub(super) fn insert(self, name: String, tensors: &mut Tensors) -> Result<()> {
        if tensors.contains_key(&name) {
            return Err(self
                .file
                .fault(format!("the checkpoint has two tensors named {name}")));
        }
        tensors.insert(name, self);
        Ok(())
    }

    /// Whether it is of this type, which is no [`Format`].
    pub(super) fn is(&self, kind: &str) -> bool {
        self.format.as_ref().is_err_and(|own| own == kind)
    }

    /// Its bytes as rows of `columns` values, in blocks of so many values and bytes.
    pub(super) fn rows(
        &self,
        columns: usize,
        block_values: usize,
        block_bytes: usize,
    ) -> StoredRows {
        let (file, row_blocks) = (self.file.clone(), columns / block_values);
        StoredRows {
            file,
            offset: self.offset,
            row_blocks,
            block_values,
            block_bytes,
        }
    }
}
