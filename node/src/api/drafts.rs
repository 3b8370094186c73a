//! From a builder's settings to its sources of drafts, and their place in the coordinator's memory.

use partita_engine::{
    DraftDecoder, DraftModel, GpuBudget, Model, Placer, PlacerOptions, Tokenizer,
};

use super::{Builder, Loaded};
use crate::{
    Error, Result, Speculate,
    group::Home,
    planner::Capacity,
    protocol::RankInfo,
    speculation::{Drafter, ModelDrafter, Ngrams, Speculator},
};

/// How much slower a draft in RAM is taken to be than a model on a GPU, until that is measured.
const RAM_SLOWDOWN: f64 = 10.0;

/// A draft model or an MTP layer that has its memory, and is still to be loaded.
pub(crate) struct PlacedDraft {
    draft: DraftModel,
    is_on_gpu: bool,
}

impl Builder {
    /// Opens the model that is to draft for `main`, and takes its memory out of what the
    /// coordinator offers to the plan. Blocks.
    pub(super) fn place_draft(
        &self,
        main: &Loaded,
        home: &mut RankInfo,
    ) -> Result<Option<PlacedDraft>> {
        let Some(model) = main.workload.model() else {
            return Ok(None);
        };
        let Some(draft) = self.open_draft(main, model, home)? else {
            return Ok(None);
        };
        let largest = Capacity::new(model, self.limits, u64::MAX / 2, 0)?;
        let cache = largest.cache.pages * draft.model().page_bytes()
            + 2 * largest.sequences * draft.model().state_bytes();
        // On a GPU, a growing cache is there twice for a moment.
        let on_gpu = draft.bytes() + 2 * cache as u64;
        let gpu = (home.gpu.as_mut())
            .filter(|gpu| on_gpu <= spare(GpuBudget(gpu.memory).usable(), model));
        let is_on_gpu = gpu.is_some();
        match gpu {
            Some(gpu) if gpu.memory == u64::MAX => {}
            Some(gpu) => gpu.memory -= on_gpu,
            None => home.memory = home.memory.saturating_sub(draft.bytes()),
        }
        Ok(Some(PlacedDraft { draft, is_on_gpu }))
    }

    fn open_draft(
        &self,
        main: &Loaded,
        model: &Model,
        home: &RankInfo,
    ) -> Result<Option<DraftModel>> {
        let refuse = |problem: String| Err(Error::Settings(problem));
        match (self.speculate, &self.draft_model, model.mtp()) {
            (Speculate::Auto | Speculate::Draft, Some(name), _) => {
                let draft = self.open_model(name)?;
                check_vocabulary(main, model, name, &draft.model, &draft.tokenizer)?;
                Ok(Some(DraftModel::new(draft.model)))
            }
            (Speculate::Draft, None, _) => {
                refuse("--speculate draft needs a model: name one with --draft-model".into())
            }
            (Speculate::Mtp, _, None) => refuse(format!(
                "{} has no MTP layer: use --speculate auto, ngram or draft",
                main.name
            )),
            (Speculate::Mtp, _, Some(mtp)) => Ok(Some(mtp.clone())),
            (Speculate::Auto, None, Some(mtp)) if mtp.bytes() > spare(home.memory, model) => {
                tracing::info!("memory is too short for the MTP layer; --speculate mtp insists");
                Ok(None)
            }
            (Speculate::Auto, None, mtp) => Ok(mtp.cloned()),
            (Speculate::Off | Speculate::Ngram, ..) => Ok(None),
        }
    }

    /// Loads `draft` onto the coordinator's devices, beside the other sources.
    pub(crate) async fn load_drafts(
        &self,
        draft: Option<PlacedDraft>,
        home: &Home,
    ) -> Result<Speculator> {
        let Some(model) = home.workload.model() else {
            return Ok(Speculator::default());
        };
        #[cfg(feature = "testing")]
        if let Some(script) = self.scripted_drafts.clone() {
            return Ok(script.speculator());
        }
        let mut drafters: Vec<Box<dyn Drafter>> = Vec::new();
        if matches!(self.speculate, Speculate::Auto | Speculate::Ngram) {
            drafters.push(Box::new(Ngrams::default()));
        }
        if let Some(draft) = draft {
            let (main, placer) = (model.clone(), home.rank().placer.clone());
            let loaded = home.executor().aside(move || draft.load(&main, &placer));
            drafters.push(Box::new(loaded.await?));
        }
        let least_depth = usize::from(self.speculate != Speculate::Auto);
        Ok(Speculator::new(model, drafters, least_depth))
    }
}

impl PlacedDraft {
    fn load(&self, main: &Model, home: &Placer) -> Result<ModelDrafter> {
        // A placer of its own keeps its routes out of the main model's statistics.
        let options = PlacerOptions {
            gpu: self.is_on_gpu.then(|| home.main_device().clone()),
            ..PlacerOptions::default()
        };
        let decoder = DraftDecoder::load(&Placer::new(home.cpu().clone(), options), &self.draft)?;
        let draft = self.draft.model();
        let weights = draft.bytes_read(1) / main.bytes_read(1);
        let layers = draft.layer_count() as f64 / main.layer_count() as f64;
        let size = match home.gpu_budget() {
            None => weights,
            // A small model's time on a GPU goes by its dispatches.
            Some(_) if self.is_on_gpu => weights.max(layers),
            Some(_) => weights * RAM_SLOWDOWN,
        };
        Ok(ModelDrafter::new(decoder, main.vocabulary(), size))
    }
}

/// What a draft may take of `memory`: half of what `model` leaves, or an eighth if that does not fit.
fn spare(memory: u64, model: &Model) -> u64 {
    let left = memory.checked_sub(model.weight_bytes());
    left.map_or(memory / 8, |left| left / 2)
}

/// The ids must stand for the same text. Only the padding and the control tokens may differ.
fn check_vocabulary(
    main: &Loaded,
    model: &Model,
    name: &str,
    draft: &Model,
    tokenizer: &Result<Tokenizer>,
) -> Result<()> {
    let difference = match (tokenizer, &main.tokenizer) {
        (Ok(own), Ok(wanted)) => first_difference(own, wanted),
        _ => (draft.vocabulary() != model.vocabulary()).then(|| {
            let (own, wanted) = (draft.vocabulary(), model.vocabulary());
            format!("it has {own} tokens, not {wanted}")
        }),
    };
    difference.map_or(Ok(()), |difference| {
        Err(Error::Settings(format!(
            "the draft model {name} has another vocabulary than {}: {difference}; \
             take a smaller model of the same family",
            main.name
        )))
    })
}

fn first_difference(own: &Tokenizer, wanted: &Tokenizer) -> Option<String> {
    let is_padding = |it: &Tokenizer, id| it.is_special(id) || it.token_bytes(id).is_empty();
    let id = (0..own.len().max(wanted.len()) as u32).find(|&id| {
        own.token_bytes(id) != wanted.token_bytes(id)
            && !(is_padding(own, id) && is_padding(wanted, id))
    })?;
    let [own, wanted] = [own, wanted].map(|it| String::from_utf8_lossy(it.token_bytes(id)));
    Some(format!("its token {id} is {own:?}, not {wanted:?}"))
}
