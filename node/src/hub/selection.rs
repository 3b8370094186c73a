//! Which files of a repository a model needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{HubError, ModelName, Result, listing::stays_inside};

pub(super) const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
pub(super) const TOKENIZER: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];
const EXTRAS: [&str; 6] = [
    "added_tokens.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];

pub(super) struct Request<'a> {
    pub(super) name: &'a ModelName,
    pub(super) config_only: bool,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Request<'_> {
    /// Has `obtain` put each file that is needed in `folder`, and gives the model's path.
    /// `names` are the files of the repository.
    pub(super) fn gather(
        &self,
        names: &[&str],
        folder: &Path,
        obtain: impl Fn(&str) -> Result<()>,
    ) -> Result<PathBuf> {
        let has = |name| names.contains(&name);
        if let Some(gguf) = self.gguf(names)? {
            gguf.parts().try_for_each(|part| obtain(&part))?;
            return Ok(folder.join(gguf.first));
        }
        obtain(CONFIG)?;
        if self.config_only {
            return Ok(folder.into());
        }
        TOKENIZER
            .into_iter()
            .chain(EXTRAS)
            .filter(|name| has(name))
            .try_for_each(&obtain)?;
        if has(WEIGHTS) {
            obtain(WEIGHTS)?;
        } else {
            obtain(INDEX)?;
            self.read_index(&folder.join(INDEX))?
                .iter()
                .try_for_each(|part| obtain(part))?;
        }
        Ok(folder.into())
    }

    /// The GGUF file that is meant, or `None` for a checkpoint folder.
    pub(super) fn gguf<'a>(&self, names: &[&'a str]) -> Result<Option<Gguf<'a>>> {
        let has = |name| names.contains(&name);
        let is_checkpoint = has(CONFIG) && (self.config_only || has(WEIGHTS) || has(INDEX));
        let is_gguf = self.name.quantisation.is_some() || !is_checkpoint;
        is_gguf.then(|| self.choose_gguf(names)).transpose()
    }

    fn read_index(&self, path: &Path) -> Result<BTreeSet<String>> {
        let Index { weight_map } =
            serde_json::from_slice(&fs::read(path).map_err(HubError::at(path))?)
                .map_err(|problem| self.unusable(format!("its {INDEX} is damaged: {problem}")))?;
        match weight_map.values().find(|name| !stays_inside(name)) {
            Some(name) => Err(self.unusable(format!("its {INDEX} names {name:?}, outside it"))),
            None => Ok(weight_map.into_values().collect()),
        }
    }

    fn choose_gguf<'a>(&self, names: &[&'a str]) -> Result<Gguf<'a>> {
        let mut all: Vec<Gguf> = names
            .iter()
            .copied()
            .filter_map(Gguf::starting_at)
            .collect();
        // A model that is there both whole and in parts counts once.
        all.sort_by(|a, b| (&a.key, a.count).cmp(&(&b.key, b.count)));
        all.dedup_by(|a, b| a.key == b.key);

        let asked = self.name.quantisation.as_deref();
        let mut found: Vec<&Gguf> = all
            .iter()
            .filter(|g| asked.is_none_or(|q| g.is(q)))
            .collect();
        // `Q4_K_M` means the plain file where there is a `UD-Q4_K_M` too.
        let is_exact = |gguf: &&Gguf| asked.is_some_and(|q| gguf.label().eq_ignore_ascii_case(q));
        if found.iter().any(is_exact) {
            found.retain(is_exact);
        }
        let labels: BTreeSet<String> = all.iter().map(Gguf::label).collect();
        let labels = Vec::from_iter(labels).join(", ");
        let repo = &self.name.repo;
        Err(self.unusable(match (asked, &found[..]) {
            (_, &[only]) => return Ok(only.clone()),
            (None, []) => format!("it has neither {CONFIG} with {WEIGHTS} nor a GGUF file"),
            (None, _) => format!("it has only GGUF files. Name one as {repo}:NAME, from {labels}"),
            (Some(asked), []) if all.is_empty() => {
                format!("it has no GGUF file. Leave out :{asked}, or name a GGUF repository")
            }
            (Some(asked), []) => format!("it has no {asked:?} file. Choose from {labels}"),
            (Some(asked), _) => {
                let files = found
                    .iter()
                    .map(|gguf| gguf.first)
                    .collect::<Vec<_>>()
                    .join(", ");
                format!("several files are {asked}. Name one as {repo}:FILE, from {files}")
            }
        }))
    }

    fn unusable(&self, problem: String) -> HubError {
        HubError::unusable(&self.name.repo, problem)
    }
}

/// A model in one GGUF file, or in parts named `STEM-00001-of-00003.gguf` and so on.
#[derive(Clone)]
pub(super) struct Gguf<'a> {
    pub(super) first: &'a str,
    stem: &'a str,
    /// The stem in capitals, with `-` before, between and after its words.
    key: String,
    count: u32,
}

impl<'a> Gguf<'a> {
    fn starting_at(first: &'a str) -> Option<Self> {
        let whole = first.strip_suffix(".gguf")?;
        let split = whole.rsplit_once("-of-").and_then(|(rest, count)| {
            let (stem, part) = rest.rsplit_once('-').filter(|_| count.len() == 5)?;
            Some((stem, part.parse().ok()?, count.parse().ok()?))
        });
        let (stem, part, count): (_, u32, _) = split.unwrap_or((whole, 1, 1));
        let key = words(stem);
        // Vision projectors and importance matrices are GGUF files, but not models.
        let is_model = !key.contains("-MMPROJ-") && !key.starts_with("-IMATRIX");
        (part == 1 && is_model).then_some(Self {
            first,
            stem,
            key,
            count,
        })
    }

    fn parts(&self) -> impl Iterator<Item = String> {
        let Self {
            first, stem, count, ..
        } = self;
        let later = (2..=*count).map(move |part| format!("{stem}-{part:05}-of-{count:05}.gguf"));
        std::iter::once(first.to_string()).chain(later)
    }

    fn is(&self, asked: &str) -> bool {
        self.first == asked
            || self.key.contains(&words(asked))
            || self.key.ends_with(&format!("_{}-", asked.to_uppercase()))
    }

    /// Its quantisation, or its file name if that shows none.
    fn label(&self) -> String {
        let is_format = |word: &&str| {
            let size = word.trim_start_matches(char::is_alphabetic);
            let kind = &word[..word.len() - size.len()];
            ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"].contains(&kind) && !size.is_empty()
        };
        match self.key.rsplit('-').find(is_format) {
            Some(format) if self.key.contains("-UD-") => format!("UD-{format}"),
            Some(format) => format.into(),
            None => self.first.into(),
        }
    }
}

fn words(text: &str) -> String {
    format!("-{}-", text.to_uppercase().replace(['.', '/'], "-"))
}
