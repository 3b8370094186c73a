//! What an output was made from, kept beside it so that a resumed run adds only more of the same.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use miette::{Result, bail, ensure, miette};
use partita::{KvFormat, ModelInfo};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Input, Shard, input::cannot_read, journal::cannot_write};
use crate::server::api::Overrides;

const FORMAT: u32 = 1;
const ADVICE: &str = "delete the output to start again, or name another";

/// Weights are told apart by this many samples of each file, since reading them all takes minutes.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 64 << 10;
const MODEL_FILES: [&str; 4] = ["safetensors", "gguf", "json", "jinja"];

#[derive(Deserialize, PartialEq, Serialize)]
pub(super) struct State {
    format: u32,
    /// A name on the hub, or a hash of a local model's files, which may move.
    model: String,
    quantize: Option<String>,
    /// Outputs from before there was a choice have the default.
    #[serde(default)]
    kv_format: KvFormat,
    /// A hash of the template that replaced the model's own.
    chat_template: Option<String>,
    input: String,
    shard: String,
}

impl State {
    pub(super) fn new(
        model: &ModelInfo,
        overrides: &Overrides,
        input: &Input,
        shard: Shard,
    ) -> Result<Self> {
        let path = Path::new(&model.name);
        let files = path.exists().then(|| fingerprint(path)).transpose();
        Ok(Self {
            format: FORMAT,
            model: files
                .map_err(|cause| cannot_read(path, cause))?
                .unwrap_or(model.name.clone()),
            quantize: model.quantize.map(|format| format!("{format:?}")),
            kv_format: model.kv_format,
            chat_template: (overrides.chat_template.as_ref())
                .map(|text| blake3::hash(text.as_bytes()).to_string()),
            input: input.hash.to_string(),
            shard: shard.to_string(),
        })
    }

    /// The state of the results in `output`, if there are any.
    pub(super) fn read(output: &Path, is_empty: bool) -> Result<Option<Self>> {
        if is_empty {
            return Ok(None);
        }
        let path = beside(output);
        let state: Value = match fs::read(&path) {
            Ok(text) => serde_json::from_slice(&text).unwrap_or_default(),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                bail!(
                    "{} exists, but {} does not; {ADVICE}",
                    output.display(),
                    path.display()
                )
            }
            Err(cause) => return Err(cannot_read(&path, cause)),
        };
        let name = path.display();
        if let Some(format) = state["format"]
            .as_u64()
            .filter(|&format| format != u64::from(FORMAT))
        {
            bail!(
                "{name} has format {format}, and this version of Partita reads {FORMAT}; {ADVICE}"
            );
        }
        serde_json::from_value(state)
            .map(Some)
            .map_err(|_| miette!("{name} is damaged; {ADVICE}"))
    }

    pub(super) fn write(&self, output: &Path) -> Result<()> {
        let path = beside(output);
        let written = File::create(&path)
            .and_then(|mut file| writeln!(file, "{:#}", json!(self)).and(file.sync_all()));
        written.map_err(|cause| cannot_write(&path, cause))
    }

    pub(super) fn check_same_job(
        &self,
        earlier: &Self,
        output: &Path,
        may_be_corrected: bool,
    ) -> Result<()> {
        for (what, same) in [
            ("the model", self.model == earlier.model),
            ("--quantize", self.quantize == earlier.quantize),
            ("--kv-format", self.kv_format == earlier.kv_format),
            (
                "--chat-template",
                self.chat_template == earlier.chat_template,
            ),
            ("the input", self.input == earlier.input || may_be_corrected),
            ("--shard", self.shard == earlier.shard),
        ] {
            ensure!(
                same,
                "{what} has changed since {} was begun; {ADVICE}",
                output.display()
            );
        }
        Ok(())
    }
}

fn beside(output: &Path) -> PathBuf {
    output.with_added_extension("state")
}

fn fingerprint(model: &Path) -> io::Result<String> {
    let mut files = vec![model.to_owned()];
    if model.is_dir() {
        files = model
            .read_dir()?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<_>>()?;
        files.retain(|file| {
            file.extension()
                .is_some_and(|end| MODEL_FILES.iter().any(|e| end == *e))
        });
        files.sort();
    }
    let mut hasher = blake3::Hasher::new();
    for path in files {
        let mut file = File::open(path)?;
        let length = file.metadata()?.len();
        hasher.update(&length.to_le_bytes());
        for start in (0..length).step_by((length / SAMPLES).max(SAMPLE_BYTES) as usize) {
            file.seek(SeekFrom::Start(start))?;
            hasher.update_reader((&file).take(SAMPLE_BYTES))?;
        }
    }
    Ok(hasher.finalize().to_string())
}
