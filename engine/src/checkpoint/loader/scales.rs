//! Finding the scales of MXFP4, FP8 and NVFP4 weights, which lie in tensors of their own.

use super::{E4M3, E8M0, Loader, QUANTIZATION};
use crate::{
    checkpoint::{mxfp4::SplitMxfp4, scaled::Scales, tensor::Tensor},
    error::Result,
    weights::{Format, Matrix},
};

impl<'a> Loader<'a> {
    /// A stack of MXFP4 matrices, in the tensors whose names go on with `_blocks` and `_scales`.
    pub(crate) fn mxfp4(&self, [count, rows, columns]: [usize; 3]) -> Result<Vec<Matrix>> {
        let nibbles = self
            .suffixed("blocks")
            .bytes(&[count, rows, columns / 32, 16])?;
        let exponents = self
            .suffixed("scales")
            .bytes(&[count, rows, columns / 32])?;
        let stack = self.split_mxfp4(nibbles.zip(exponents), count * rows, columns)?;
        Ok(stack.unstack(count))
    }

    /// One MXFP4 matrix, in the `weight` and the `scale` below this place.
    pub(crate) fn scaled_mxfp4(&self, rows: usize, columns: usize) -> Result<Matrix> {
        let nibbles = self.weight().bytes(&[rows, columns / 2])?;
        let exponents = self.at(["scale"; 2]).bytes(&[rows, columns / 32])?;
        self.split_mxfp4(nibbles.zip(exponents), rows, columns)
    }

    fn split_mxfp4(
        &self,
        stored: Option<(&Tensor, &Tensor)>,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix> {
        if !columns.is_multiple_of(32) {
            return Err(self.fault(format!("has rows of {columns}, which MXFP4 cannot store")));
        }
        let matrix = match stored {
            Some((nibbles, exponents)) => {
                let source = SplitMxfp4 {
                    nibbles: nibbles.rows(columns, 32, 16),
                    exponents: exponents.rows(columns, 32, 1),
                };
                Matrix::from_source(Format::MXFP4, rows, columns, source)
            }
            None => self.random(Format::MXFP4, rows, columns, None)?,
        };
        Ok(self.pack(matrix, self.checkpoint.quantize))
    }

    /// The tensor here, which holds raw bytes. `None` if weights are random.
    fn bytes(&self, shape: &[usize]) -> Result<Option<&'a Tensor>> {
        match self.find(shape)? {
            Some(tensor) if !["U8", "I8", E8M0].iter().any(|kind| tensor.is(kind)) => {
                Err(self.fault("must be of type U8, I8 or F8_E8M0"))
            }
            found => Ok(found),
        }
    }

    /// A table like [`Loader::embedding`]. If it is FP8, it may have one `scale` for all its values.
    pub(crate) fn table(&self, [rows, columns]: [usize; 2], scale: &Self) -> Result<Matrix> {
        let found = self.find(&[rows, columns])?;
        let Some(tensor) = found.filter(|it| it.is(E4M3) && scale.exists()) else {
            return self.embedding(&[rows, columns]);
        };
        let value = scale.values(&[1], 1.0)?;
        if tensor.file.is_absent() {
            return self.random(Format::BF16, rows, columns, Some(1.0));
        }
        let scales = Scales {
            values: Matrix::from_values(Format::F32, 1, 1, &value)?,
            matrix_rows: rows,
            tile_rows: rows,
            tile_columns: columns,
        };
        Ok(scales.fp8(tensor, rows, columns))
    }

    /// The scales of the FP8 tensor here: of blocks, of rows or of whole matrices.
    pub(super) fn fp8_scales(&self, shape: &[usize]) -> Result<Scales> {
        let places = [
            self.suffixed("scale_inv"),
            self.suffixed("scale"),
            self.scale_beside(),
        ];
        let place = places.iter().find(|it| it.exists()).unwrap_or(&places[0]);
        let [ref stack @ .., rows, columns] = *shape else {
            return Err(self.fault("is no matrix, and cannot be FP8"));
        };
        let grid = match place.stored_shape() {
            Some(&[.., down, across]) => [down, across],
            _ => [1, 1],
        };
        let quantization = self.checkpoint.settings.section(QUANTIZATION)?;
        let block: [usize; 2] = quantization
            .get(["weight_block_size", ""])?
            .unwrap_or([128; 2]);
        // A matrix may end inside a block.
        let tile = |axis: usize, size: usize| match block[axis] {
            block @ 1.. if size.div_ceil(block) == grid[axis] => block,
            _ => (size / grid[axis].max(1)).max(1),
        };
        let (tile_rows, tile_columns) = (tile(0, rows), tile(1, columns));
        let tiles = [rows.div_ceil(tile_rows), columns.div_ceil(tile_columns)];
        Ok(Scales {
            values: place.plain(&[stack, &tiles].concat())?,
            matrix_rows: rows,
            tile_rows,
            tile_columns,
        })
    }

    /// The scale of each matrix here, if they are NVFP4 and the file has such scales.
    pub(super) fn nvfp4_scales(&self, format: Format, shape: &[usize]) -> Result<Option<Scales>> {
        let (Format::NVFP4, &[ref stack @ .., rows, columns]) = (format, shape) else {
            return Ok(None);
        };
        let place = self.scale_beside();
        if !place.exists() {
            return Ok(None);
        }
        Ok(Some(Scales {
            values: place.plain(&[stack, &[1]].concat())?,
            matrix_rows: rows,
            tile_rows: rows,
            tile_columns: columns,
        }))
    }

    /// The tensor whose name goes on with `_` and `suffix`.
    fn suffixed(&self, suffix: &str) -> Self {
        Self {
            name: format!("{}_{suffix}", self.name),
            ..*self
        }
    }

    /// The `scale` beside the `weight` here.
    fn scale_beside(&self) -> Self {
        Self {
            name: format!("{}scale", self.name.trim_end_matches("weight")),
            ..*self
        }
    }
}
