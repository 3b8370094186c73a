//! Finding, downloading and opening the model that a builder names.

use std::{path::Path, sync::Arc};

use partita_engine::{ExpertLayer, Model, Tokenizer, Workload};

use super::{Builder, DEFAULT_MODEL, Source};
use crate::{
    Error, Progress, Result, Speculate, hub,
    protocol::ModelSource,
    rank::{FileStamps, JobTerms, KnownHashes},
};

/// A model or some layers, opened but not read.
#[derive(Clone)]
pub(crate) struct Loaded {
    pub name: String,
    pub workload: Workload,
    /// Or why there is none, which matters only to those who bring text.
    pub tokenizer: Result<Tokenizer>,
    /// `None` unless its weights are in files.
    pub files: Option<ModelFiles>,
}

pub(super) struct Opened {
    pub model: Model,
    /// Or why there is none.
    pub tokenizer: Result<Tokenizer>,
    files: Option<ModelFiles>,
}

#[derive(Clone)]
pub(crate) struct ModelFiles {
    source: ModelSource,
    /// `None` if they changed while the model was opened.
    stamps: Option<FileStamps>,
}

impl Loaded {
    pub(crate) fn of_layers(layers: Vec<ExpertLayer>) -> Self {
        let tokenizer = Err(Error::Request(
            "this coordinator has layers, but no model".into(),
        ));
        Self {
            name: String::new(),
            workload: Workload::of_layers(layers),
            tokenizer,
            files: None,
        }
    }

    pub(super) fn terms(&self, only_measures: bool, cache: Option<&Path>) -> JobTerms {
        let hashes = |files: &ModelFiles| {
            let (folder, stamps) = (cache?.join("hashes"), files.stamps.as_ref()?);
            Some(KnownHashes::new(folder, stamps, files.source.quantize))
        };
        JobTerms {
            model: self.files.as_ref().map(|files| files.source.clone()),
            hashes: self.files.as_ref().and_then(hashes),
            only_measures,
        }
    }
}

impl Builder {
    /// Downloads the model if need be, and checks it. Blocks.
    pub(crate) fn open(&self) -> Result<Loaded> {
        let name = match &self.source {
            Some(Source::InMemory(loaded)) => return Ok(loaded.clone()),
            Some(Source::Named(name)) => name,
            None => DEFAULT_MODEL,
        };
        let opened = self.open_model(name)?;
        Ok(Loaded {
            name: name.into(),
            workload: Workload::of_model(Arc::new(opened.model)),
            tokenizer: opened.tokenizer,
            files: opened.files,
        })
    }

    /// Downloads a model if need be. Blocks.
    pub(super) fn open_model(&self, name: &str) -> Result<Opened> {
        let progress =
            |file: &str, done, total| (self.progress)(Progress::Downloading { file, done, total });
        let path = hub::resolve(name, self.options.random_weights, &progress)
            .map_err(|cause| Error::Download(cause.to_string()))?;
        let stamps = FileStamps::of(&path).ok();
        let mut model = Model::open(&path, &self.options)?.with_kv_format(self.kv_format);
        if self.skews_routing {
            model = model.with_skewed_routing()?;
        }
        let absent = || {
            Error::Request(format!(
                "{name} has no tokenizer, so it takes only token ids"
            ))
        };
        let tokenizer = Tokenizer::open(&path)
            .map_err(Error::from)
            .and_then(|t| t.ok_or_else(absent));
        Ok(Opened {
            model,
            tokenizer,
            files: self.files(name, &path, stamps),
        })
    }

    /// Of a model that was just opened, and had these `stamps` before.
    fn files(&self, name: &str, path: &Path, stamps: Option<FileStamps>) -> Option<ModelFiles> {
        let source = ModelSource {
            // Only a path in UTF-8 can be sent.
            path: std::path::absolute(path)
                .ok()
                .filter(|it| it.to_str().is_some())?,
            name: (!Path::new(name).exists()).then(|| name.into()),
            quantize: self.options.quantize,
        };
        let stamps = stamps.filter(|before| FileStamps::of(path).is_ok_and(|now| now == *before));
        (!self.options.random_weights).then_some(ModelFiles { source, stamps })
    }

    /// The same settings with only the shapes of the model, if that is still to be downloaded.
    pub(super) async fn outlined(&self) -> Result<Option<Self>> {
        let name = match &self.source {
            Some(Source::InMemory(_)) => return Ok(None),
            Some(Source::Named(name)) => name.clone(),
            None => DEFAULT_MODEL.into(),
        };
        let (asked, options) = (name.clone(), self.options.clone());
        let outline = tokio::task::spawn_blocking(move || hub::outline(&asked, &options))
            .await
            .map_err(|cause| Error::Internal(cause.to_string()))?
            .map_err(|cause| Error::Download(cause.to_string()))?;
        Ok(outline.map(|model| Self {
            source: Some(Source::InMemory(Loaded {
                name,
                workload: Workload::of_model(Arc::new(model.with_kv_format(self.kv_format))),
                tokenizer: Err(Error::Internal("an outline has no tokenizer".into())),
                files: None,
            })),
            // An outline may lack the MTP layer, and a draft model would have to be downloaded.
            speculate: Speculate::Off,
            ..self.clone()
        }))
    }
}
