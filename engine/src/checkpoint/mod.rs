//! Reading checkpoints: their settings, and where each tensor lies.

mod file;
mod generation;
pub(crate) mod gguf;
mod guard;
mod json;
mod loader;
mod mxfp4;
mod safetensors;
mod scaled;
mod settings;
mod tensor;
#[cfg(test)]
pub(crate) mod tests;

use std::{
    cell::RefCell,
    collections::BTreeSet,
    io::{self, Read},
    path::{Path, PathBuf},
};

pub use generation::SamplingDefaults;
pub(crate) use guard::WeightFiles;
pub(crate) use loader::{Loader, RANDOM_GAIN};
pub(crate) use settings::Settings;
use tensor::Tensors;

use crate::{
    error::{Error, Result},
    weights::Format,
};

/// Rope's frequencies follow from the settings. The scales are for engines that round activations
/// or the KV cache to 8-bit floats.
const IDLE_TENSORS: [&str; 5] = [
    "rotary_emb.inv_freq",
    ".input_scale",
    "activation_scale",
    ".k_scale",
    ".v_scale",
];

/// How to open a model.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    /// Makes up the weights, so that only `config.json` is needed. For measuring speed.
    pub random_weights: bool,
    /// Converts matrices of floats to this format as they are read. Routers and other small
    /// tensors stay as they are.
    pub quantize: Option<Format>,
}

/// The files of a checkpoint that has not been downloaded.
pub trait RemoteFiles {
    /// The length of the file at `path`, and a reader at its first byte.
    fn open(&self, path: &Path) -> io::Result<(u64, Box<dyn Read>)>;
}

/// What transformers calls a setting or a tensor, and what GGUF calls it; empty if it has no word.
pub(crate) type Name<'a> = [&'a str; 2];

/// The kind of file that a model comes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Container {
    Safetensors,
    Gguf,
}

impl Container {
    pub(crate) fn pick<T>(self, [safetensors, gguf]: [T; 2]) -> T {
        match self {
            Self::Safetensors => safetensors,
            Self::Gguf => gguf,
        }
    }
}

/// An open checkpoint, of which only the headers have been read.
pub(crate) struct Checkpoint {
    path: PathBuf,
    pub settings: Settings,
    pub stop_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
    pub files: WeightFiles,
    /// `None` for random weights.
    tensors: Option<Tensors>,
    quantize: Option<Format>,
    record: RefCell<Record>,
}

/// What loaders have done with a checkpoint.
#[derive(Default)]
struct Record {
    used: BTreeSet<String>,
    /// How many values were read into memory.
    values: usize,
    /// The formats that were taken where the one asked for could not be, and the rows' lengths.
    fallbacks: BTreeSet<(Format, usize)>,
}

impl Checkpoint {
    /// `admit` sees the settings before any tensor is looked for, and says what they describe.
    /// With `remote`, `path` names a GGUF file there.
    pub(crate) fn open<T>(
        path: &Path,
        remote: Option<&dyn RemoteFiles>,
        options: &OpenOptions,
        admit: impl FnOnce(&mut Settings) -> Result<T>,
    ) -> Result<(Self, T)> {
        let is_folder = remote.is_none() && path.metadata().map_err(unreadable(path))?.is_dir();
        let (admitted, settings, stop_tokens, sampling, tensors);
        if remote.is_some() || !is_folder && gguf::is_gguf(path)? {
            let (metadata, stored) = gguf::read(path, remote)?;
            if options.random_weights {
                tracing::warn!("a GGUF file brings its own weights, so they are not random");
            }
            let mut found = metadata.settings(path);
            (admitted, settings) = (admit(&mut found)?, found);
            sampling = SamplingDefaults::read(&settings);
            (stop_tokens, tensors) = (metadata.stop_tokens(), Some(stored));
        } else {
            let folder = path.parent().filter(|_| !is_folder).unwrap_or(path);
            let is_config = !is_folder && path.extension() != Some("safetensors".as_ref());
            let config = if is_config {
                path.into()
            } else {
                config_in(folder)?
            };
            let mut found = Settings::new(&config, Container::Safetensors, json::read(&config)?);
            // `admit` may replace these by those of a wrapped text model.
            let outer = found.one_or_many(json::END_TOKENS)?;
            (admitted, settings) = (admit(&mut found)?, found);
            let generation = json::generation_config(folder)?;
            stop_tokens = [json::stop_tokens(&generation, &settings)?, outer].concat();
            sampling = SamplingDefaults::read(&generation);
            tensors = (!options.random_weights)
                .then(|| safetensors::read(folder))
                .transpose()?;
        }
        if let Some(format) = options.quantize.filter(|_| tensors.is_some()) {
            // Fails now, and not in the middle of loading, for a format that has no quantiser.
            format.encode(&[])?;
        }
        let files = match tensors.as_ref().filter(|_| remote.is_none()) {
            Some(tensors) => WeightFiles::guard(tensors)?,
            None => WeightFiles::default(),
        };
        let (path, quantize, record) = (path.into(), options.quantize, RefCell::default());
        Ok((
            Self {
                path,
                settings,
                stop_tokens,
                sampling,
                files,
                tensors,
                quantize,
                record,
            },
            admitted,
        ))
    }

    /// Refuses tensors that no loader asked for, since the model would run without them, and
    /// notes what was not quantised as asked.
    pub(crate) fn finish(&self) -> Result<()> {
        let record = self.record.borrow();
        let is_idle = |name: &str| IDLE_TENSORS.iter().any(|ending| name.ends_with(ending));
        let mut names = self.tensors.iter().flat_map(Tensors::keys);
        if let Some(name) = names.find(|name| !record.used.contains(*name) && !is_idle(name)) {
            let problem = format!("it has a tensor {name}, for which its settings have no place");
            return Err(faulty(&self.path, problem));
        }
        if let Some(format) = self.quantize.filter(|_| !record.fallbacks.is_empty()) {
            let each = record
                .fallbacks
                .iter()
                .map(|(to, row)| format!("{to} with rows of {row}"));
            tracing::warn!(
                "some matrices are not {format}, because they are quantised already or its blocks \
                 of {} do not divide their rows: they are {}",
                format.block_values(),
                each.collect::<Vec<_>>().join(", ")
            );
        }
        Ok(())
    }
}

fn config_in(folder: &Path) -> Result<PathBuf> {
    let problem = "the folder has no config.json; name a checkpoint's folder or a .gguf file";
    Some(folder.join("config.json"))
        .filter(|c| c.exists())
        .ok_or_else(|| faulty(folder, problem))
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Io {
        path: path.into(),
        cause,
    }
}

fn faulty(path: &Path, problem: impl Into<String>) -> Error {
    Error::Checkpoint {
        path: path.into(),
        problem: problem.into(),
    }
}
