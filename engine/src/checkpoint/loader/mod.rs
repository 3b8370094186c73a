//! Hands out tensors by short name and expected shape.

mod scales;

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Checkpoint, Name, faulty, scaled::powers_of_two, tensor::Tensor};
use crate::{
    error::{Error, Result},
    weights::{Format, Linear, Matrix, Source},
};

/// Values in one tensor: ten times the largest published stack of experts.
const MAX_TENSOR_VALUES: u64 = 1 << 36;
/// Values in all the gains and biases of a model, which are held in memory. This is three
/// times what gpt-oss-120b has.
const MAX_HELD_VALUES: usize = 1 << 27;
/// The gain of a random matrix. Below 1, each token's embedding dominates the residual stream, so
/// that activations stay small and tokens are not all routed alike.
pub(crate) const RANDOM_GAIN: f32 = 0.3;
const E4M3: &str = "F8_E4M3";
const E8M0: &str = "F8_E8M0";
const QUANTIZATION: Name = ["quantization_config", ""];

/// A place in a checkpoint's tree of names.
#[derive(Clone)]
pub(crate) struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    name: String,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(checkpoint: &'a Checkpoint) -> Self {
        Self {
            checkpoint,
            name: String::new(),
        }
    }

    /// The place `name` below this one.
    pub(crate) fn at(&self, name: Name) -> Self {
        let part = self.checkpoint.settings.container.pick(name);
        let dot = if self.name.is_empty() || part.is_empty() {
            ""
        } else {
            "."
        };
        Self {
            checkpoint: self.checkpoint,
            name: format!("{}{dot}{part}", self.name),
        }
    }

    /// The place of a numbered layer or expert.
    pub(crate) fn index(&self, index: usize) -> Self {
        self.at([&index.to_string(); 2].map(String::as_str))
    }

    pub(crate) fn weight(&self) -> Self {
        self.at(["weight"; 2])
    }

    pub(crate) fn exists(&self) -> bool {
        self.stored_shape().is_some()
    }

    /// Allows the checkpoint to have tensors below this place that nothing loads.
    pub(crate) fn skip(&self) {
        let prefix = format!("{}.", self.name);
        let names = self
            .checkpoint
            .tensors
            .iter()
            .flat_map(|all| all.range(prefix.clone()..));
        let below = names
            .map(|(name, _)| name.clone())
            .take_while(|name| name.starts_with(&prefix));
        self.checkpoint.record.borrow_mut().used.extend(below);
    }

    /// The same for all tensors of the checkpoint that are below none of `kept`.
    pub(crate) fn skip_all_but(&self, kept: &[&Self]) {
        let names = self.checkpoint.tensors.iter().flat_map(|all| all.keys());
        let others = names.filter(|name| !kept.iter().any(|kept| name.starts_with(&kept.name)));
        self.checkpoint
            .record
            .borrow_mut()
            .used
            .extend(others.cloned());
    }

    pub(crate) fn stored_shape(&self) -> Option<&'a [usize]> {
        Some(&self.checkpoint.tensors.as_ref()?.get(&self.name)?.shape)
    }

    /// The tensor here as it is stored, with every axis but the last as rows.
    pub(crate) fn plain(&self, shape: &[usize]) -> Result<Matrix> {
        self.matrix(shape, None, None)
    }

    /// The same, in the format that was asked for.
    pub(crate) fn packed(&self, shape: &[usize]) -> Result<Matrix> {
        let quantization = self.checkpoint.settings.section(QUANTIZATION)?;
        let is_fp8 = quantization.get::<String>(["quant_method", ""])?.as_deref() == Some("fp8");
        let imitated = (is_fp8 && self.checkpoint.tensors.is_none()).then_some(Format::FP8);
        self.matrix(shape, self.checkpoint.quantize.or(imitated), None)
    }

    /// A matrix that was made from [`Loader::plain`] ones, in the format that was asked for.
    pub(crate) fn repacked(&self, matrix: Matrix) -> Matrix {
        self.pack(matrix, self.checkpoint.quantize)
    }

    /// The table of token embeddings, which is never worth quantising: it is not kept in memory.
    pub(crate) fn embedding(&self, shape: &[usize]) -> Result<Matrix> {
        self.matrix(shape, None, Some(1.0))
    }

    /// A stack of matrices that are each stored with one row per input.
    pub(crate) fn transposed(&self, [count, rows, columns]: [usize; 3]) -> Result<Vec<Matrix>> {
        if self.checkpoint.tensors.is_none() {
            return Ok(self.packed(&[count, rows, columns])?.unstack(count));
        }
        let stored = self
            .plain(&[count, columns, rows])?
            .unstack(count)
            .into_iter();
        Ok(stored
            .map(|matrix| self.pack(matrix.transposed(), self.checkpoint.quantize))
            .collect())
    }

    /// The values of a small tensor of integers. `None` if weights are random.
    pub(crate) fn integers(&self, shape: &[usize]) -> Result<Option<Vec<i64>>> {
        let (found, count) = (self.find(shape)?, self.hold(shape)?);
        let Some(tensor) = found.filter(|it| !it.file.is_absent()) else {
            return Ok(None);
        };
        let read = |size| tensor.rows(count, 1, size).read(0..1, 0..count);
        Ok(Some(if tensor.is("I64") {
            let bytes = read(8)?;
            Vec::from_iter(bytes.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)))
        } else if tensor.is("I32") {
            let bytes = read(4)?;
            let values = bytes.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it));
            values.map(i64::from).collect()
        } else {
            return Err(self.fault("must be of type I32 or I64"));
        }))
    }

    /// Counts the values of a tensor that is held in memory.
    fn hold(&self, shape: &[usize]) -> Result<usize> {
        let count = shape.iter().product();
        self.checkpoint.record.borrow_mut().values += count;
        if self.checkpoint.record.borrow().values > MAX_HELD_VALUES {
            return Err(self.fault(format!(
                "takes gains and biases past {MAX_HELD_VALUES} values"
            )));
        }
        Ok(count)
    }

    /// The values of a small tensor. With random weights they are all `neutral`.
    pub(crate) fn values(&self, shape: &[usize], neutral: f32) -> Result<Vec<f32>> {
        let is_stored = self.find(shape)?.is_some_and(|it| !it.file.is_absent());
        let count = self.hold(shape)?;
        let values = if is_stored {
            self.plain(shape)?.to_values()?
        } else {
            vec![neutral; count]
        };
        if values.iter().any(|value| !value.is_finite()) {
            return Err(self.fault("has values that are not finite: the checkpoint is damaged"));
        }
        Ok(values)
    }

    /// The `bias` below this place: if `config.json` has `declared` it, or if a GGUF file has it.
    pub(crate) fn bias(&self, shape: &[usize], declared: bool) -> Result<Option<Vec<f32>>> {
        let bias = self.at(["bias"; 2]);
        let present = self
            .checkpoint
            .settings
            .container
            .pick([declared, bias.exists()]);
        present.then(|| bias.values(shape, 0.0)).transpose()
    }

    /// The `weight` and `bias` below this place.
    pub(crate) fn linear(&self, outputs: usize, inputs: usize, biased: bool) -> Result<Linear> {
        let weight = self.weight().packed(&[outputs, inputs])?;
        Ok(Linear {
            weight,
            bias: self.bias(&[outputs], biased)?,
        })
    }

    fn matrix(
        &self,
        shape: &[usize],
        to: Option<Format>,
        deviation: Option<f32>,
    ) -> Result<Matrix> {
        let tensor = self.find(shape)?;
        let (&columns, outer) = shape.split_last().expect("a shape has an axis");
        let rows = outer.iter().product();
        let Some(tensor) = tensor else {
            let format = self.fitting(self.declared_format()?, to, columns);
            return self.random(format, rows, columns, deviation);
        };
        if tensor.is(E8M0) {
            return Ok(powers_of_two(tensor, rows, columns));
        }
        if tensor.is(E4M3) {
            return Ok(self.pack(self.fp8_scales(shape)?.fp8(tensor, rows, columns), to));
        }
        let format = tensor.format.clone().map_err(|kind| {
            Error::Unsupported(format!(
                "{}: tensor {} is of type {kind}, but safetensors must be F32, F16, BF16 or F8_E4M3",
                tensor.file.path.display(),
                self.name
            ))
        })?;
        let block = format.block_values();
        if tensor
            .shape
            .last()
            .is_some_and(|stored| block > 1 && *stored != columns)
        {
            return Err(self.fault(format!(
                "has rows of {columns}, which {format} cannot store"
            )));
        }
        let scales = self.nvfp4_scales(format, shape)?;
        if tensor.file.is_absent() {
            let format = scales.map_or(format, |_| Format::NVFP4_SCALED);
            return Ok(self.pack(self.random(format, rows, columns, deviation)?, to));
        }
        if let Some(scales) = scales {
            return Ok(scales.nvfp4(tensor, rows, columns));
        }
        let source = tensor.rows(columns, block, format.bytes(block));
        Ok(self.pack(Matrix::from_source(format, rows, columns, source), to))
    }

    /// The tensor here, or `None` if weights are random. Axes of length 1 do not count.
    fn find(&self, shape: &[usize]) -> Result<Option<&'a Tensor>> {
        let values = shape
            .iter()
            .fold(1, |all: u64, &axis| all.saturating_mul(axis as u64));
        if values > MAX_TENSOR_VALUES.min(isize::MAX as u64 / 4) {
            return Err(self.fault(format!(
                "would have the shape {shape:?}, which is too large"
            )));
        }
        let Some(tensors) = &self.checkpoint.tensors else {
            return Ok(None);
        };
        let tensor = tensors
            .get(&self.name)
            .ok_or_else(|| self.fault("is missing"))?;
        let counts = |axis: &&usize| **axis != 1;
        if !tensor
            .shape
            .iter()
            .filter(counts)
            .eq(shape.iter().filter(counts))
        {
            let found = &tensor.shape;
            return Err(self.fault(format!(
                "has the shape {found:?}; the settings need {shape:?}"
            )));
        }
        self.checkpoint
            .record
            .borrow_mut()
            .used
            .insert(self.name.clone());
        Ok(Some(tensor))
    }

    fn pack(&self, matrix: Matrix, to: Option<Format>) -> Matrix {
        let format = self.fitting(matrix.format(), to, matrix.columns());
        if format == matrix.format() {
            matrix
        } else {
            matrix.converted(format)
        }
    }

    /// The format for rows that are `stored` and were asked for in another.
    fn fitting(&self, stored: Format, wanted: Option<Format>, columns: usize) -> Format {
        let Some(wanted) = wanted else { return stored };
        let next = if wanted.bytes(256) > Format::Q4_0.bytes(256) {
            Format::Q8_0
        } else {
            Format::Q4_0
        };
        let is_precise = stored.is_float() || stored == Format::FP8;
        let fits = |to: &Format| is_precise && columns.is_multiple_of(to.block_values());
        let format = [wanted, next].into_iter().find(fits).unwrap_or(stored);
        if format != wanted {
            self.checkpoint
                .record
                .borrow_mut()
                .fallbacks
                .insert((format, columns));
        }
        format
    }

    /// The format that `config.json` says its weights are in.
    fn declared_format(&self) -> Result<Format> {
        Ok(
            match self
                .checkpoint
                .settings
                .get::<String>(["dtype", ""])?
                .as_deref()
            {
                Some("float32") => Format::F32,
                Some("float16") => Format::F16,
                _ => Format::BF16,
            },
        )
    }

    fn random(
        &self,
        format: Format,
        rows: usize,
        columns: usize,
        deviation: Option<f32>,
    ) -> Result<Matrix> {
        let mut seed = DefaultHasher::new();
        self.name.hash(&mut seed);
        let deviation = deviation.unwrap_or(RANDOM_GAIN / (columns as f32).sqrt());
        Matrix::random(format, rows, columns, seed.finish(), deviation)
    }

    pub(crate) fn fault(&self, problem: impl std::fmt::Display) -> Error {
        faulty(
            &self.checkpoint.path,
            format!("tensor {} {problem}", self.name),
        )
    }
}
