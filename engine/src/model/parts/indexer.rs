//! Indexers, as GLM and Qwen store them.

use super::Parts;
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    model::{
        Attention, Block, Compressor, Indexer, LatentAttention, LayerNorm, Mixer, MixerKind, Norm,
        QueryUp, Rotary, Selection,
        mixers::{MAX_BUDGET, MAX_ENTRY_SIZE, MAX_INDEX_HEADS, MAX_RATIO},
    },
    weights::Linear,
};

const BUDGET: Name = ["index_topk", "attention.indexer.top_k"];
pub(crate) const INDEXER_KINDS: Name = ["indexer_types", "attention.indexer.types"];
const POOL: Name = ["index_kpool", "attention.indexer.kpool"];
/// That of the norm on GLM's keys, whatever the others have.
const EPSILON: f32 = 1e-6;

/// What the indexers of a model share.
pub(crate) struct IndexerParts<'a> {
    parts: &'a Parts<'a>,
    heads: usize,
    pub size: usize,
}

impl<'a> IndexerParts<'a> {
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        let settings = parts.settings;
        let [heads, size] = [
            ["index_n_heads", "attention.indexer.head_count"],
            ["index_head_dim", "attention.indexer.key_length"],
        ];
        Ok(Self {
            parts,
            heads: settings.within(heads, 1..=MAX_INDEX_HEADS)?,
            size: settings.within(size, 1..=MAX_ENTRY_SIZE)?,
        })
    }

    /// Entries of `ratio` tokens, where each counts as `unit` towards the budget of the settings.
    pub(super) fn selection(&self, ratio: usize, unit: usize) -> Result<Selection> {
        let settings = self.parts.settings;
        let budget = settings.within(BUDGET, 1..=MAX_BUDGET * unit)?;
        if !budget.is_multiple_of(unit) {
            let objection = format!("the {unit} tokens of a block must divide it");
            return Err(settings.invalid(BUDGET, objection));
        }
        let budget = budget / unit;
        Ok(Selection { ratio, budget })
    }

    /// The indexer at `place`, whose queries start as those of `attention` do: with the matrix
    /// `query` and then `norm`.
    pub(super) fn sharing_queries(
        &self,
        attention: &dyn MixerKind,
        query: &Linear,
        norm: &Norm,
        keys: Compressor,
        place: &Loader,
    ) -> Result<Indexer> {
        let linear = place.at(["wq_b", "attn_q_b"]);
        let weights = place.at(["weights_proj", "proj"]).weight();
        Ok(Indexer {
            norm: attention.norm().clone(),
            keys,
            query: query.clone(),
            query_up: Some(QueryUp {
                norm: norm.clone(),
                linear: linear.linear(self.heads * self.size, norm.gain.len(), false)?,
            }),
            query_norm: None,
            head_weights: Some(weights.plain(&[self.heads, self.parts.hidden])?.into()),
            heads: self.heads,
            budget: attention.selection().map_or(0, |it| it.budget),
        })
    }

    /// For each layer of GLM, whether it has an indexer. If not, it shares the last one.
    pub(crate) fn layers_with_own(&self) -> Result<Vec<bool>> {
        let (settings, layers) = (self.parts.settings, self.parts.layers()?);
        let pattern = ["index_topk_pattern", ""];
        let name = if settings.has(INDEXER_KINDS) {
            INDEXER_KINDS
        } else {
            pattern
        };
        if !settings.has(name) {
            // llama.cpp's first files have no list, and it tells GLM-5.2 by its context.
            let shares = settings.is_gguf() && settings.get(super::CONTEXT)? >= Some(1 << 20);
            let period = settings.size_or(["index_topk_freq", ""], if shares { 4 } else { 1 })?;
            let first = settings.get(["index_skip_topk_offset", ""])?;
            let first = first.unwrap_or(if shares { 3 } else { 2 });
            let has_own = |count: usize| count.saturating_sub(first).is_multiple_of(period);
            return Ok((1..=layers).map(has_own).collect());
        }
        let has_own = |kind: String| match kind.as_str() {
            "full" | "F" => Ok(true),
            "shared" | "S" => Ok(false),
            _ => Err(settings.unsupported(name, "full and shared")),
        };
        let listed: Vec<bool> = if settings.is_gguf() {
            settings.require(name)?
        } else if let Ok(letters) = settings.require::<String>(name) {
            let kinds = letters.chars().map(String::from);
            kinds.map(has_own).collect::<Result<_>>()?
        } else {
            let kinds = settings.one_or_many(name)?.into_iter();
            kinds.map(has_own).collect::<Result<_>>()?
        };
        if listed.len() < layers {
            return Err(settings.invalid(name, format!("there are {layers} layers")));
        }
        Ok(listed)
    }

    /// GLM's sparse `attention`, after an indexer if `layer` has its own.
    pub(crate) fn before_latent(
        &self,
        layer: &Loader,
        mut attention: LatentAttention,
        has_own: bool,
    ) -> Result<Vec<Block>> {
        let settings = self.parts.settings;
        let tail = [
            "index_kpool_always_select_tail",
            "attention.indexer.kpool_select_tail",
        ];
        settings.expect_neutral(tail, true)?;
        settings.expect_neutral(["index_kpool_compress", ""], true)?;
        settings.expect_neutral(["indexer_rope_interleave", ""], true)?;
        let pool = settings
            .has(POOL)
            .then(|| settings.within(POOL, 1..=MAX_RATIO));
        let pool = pool.transpose()?;
        let place = layer.at(["self_attn.indexer", "indexer"]);
        let ratio = pool.unwrap_or(1);
        attention.selection = Some(self.selection(ratio, ratio)?);
        if !has_own {
            // Some files repeat the indexer in the layers that share it.
            place.skip();
            return Ok(vec![Block::Mixer(Mixer::Latent(attention))]);
        }
        let Some(up) = &attention.query_up else {
            return Err(settings.invalid(super::latent::QUERY_RANK, "an indexer needs it"));
        };
        let mut keys = self.glm_keys(layer, &place, pool)?;
        keys.rotary = (attention.rope_size() > 0).then(|| Rotary {
            rope: attention.rope.clone(),
            start: 0,
            interleaved: true,
        });
        let indexer = self.sharing_queries(&attention, &attention.query, &up.norm, keys, &place)?;
        self.before(indexer, Mixer::Latent(attention))
    }

    fn glm_keys(&self, layer: &Loader, place: &Loader, pool: Option<usize>) -> Result<Compressor> {
        let (size, hidden, norm) = (self.size, self.parts.hidden, place.at(["k_norm"; 2]));
        let token_norm = LayerNorm {
            bias: norm.at(["bias"; 2]).values(&[size], 0.0)?,
            norm: Norm {
                epsilon: EPSILON,
                ..self.parts.norm(norm, size)?
            },
        };
        let mut keys = Compressor::plain(place.at(["wk", "attn_k"]).linear(size, hidden, false)?);
        keys.token_norm = Some(token_norm);
        if let Some(ratio) = pool {
            let tensor = |name| {
                layer.at([
                    &format!("self_attn.indexer.index_kpool_compress_{name}"),
                    &format!("indexer_compressor_{name}.weight"),
                ])
            };
            keys.gates = Some(tensor("gate").plain(&[size, hidden])?.into());
            keys.position_bias = tensor("ape").values(&[ratio, size], 0.0)?;
            keys.ratio = ratio;
        }
        Ok(keys)
    }

    /// Qwen's sparse `attention`, after an indexer over the means of `ratio` keys.
    pub(crate) fn before_plain(
        &self,
        layer: &Loader,
        mut attention: Attention,
        ratio: usize,
    ) -> Result<Vec<Block>> {
        let Self { parts, heads, size } = *self;
        parts.settings.expect_neutral(["indexer_kv_heads", ""], 1)?;
        let (place, queries) = (layer.at(["self_attn.indexer", "indexer"]), heads * size);
        let linear = |name, rows| place.at(name).linear(rows, parts.hidden, false);
        let (query, key) = if parts.settings.is_gguf() {
            (
                linear(["", "q_proj"], queries)?,
                linear(["", "k_proj"], size)?,
            )
        } else {
            let both = linear(["index_qk_proj", ""], queries + size)?;
            (
                both.slice_rows(0..queries),
                both.slice_rows(queries..queries + size),
            )
        };
        let selection = self.selection(ratio, ratio)?;
        attention.selection = Some(selection);
        let keys = Compressor {
            ratio,
            norm: Some(parts.norm(place.at(["k_layernorm", "k_norm"]), size)?),
            rotary: attention.rope.clone().map(|rope| Rotary {
                rope,
                start: 0,
                interleaved: false,
            }),
            ..Compressor::plain(key)
        };
        let indexer = Indexer {
            norm: attention.norm.clone(),
            keys,
            query,
            query_up: None,
            query_norm: Some(parts.norm(place.at(["q_layernorm", "q_norm"]), size)?),
            head_weights: None,
            heads,
            budget: selection.budget,
        };
        self.before(indexer, Mixer::Attention(attention))
    }

    pub(super) fn before(&self, indexer: Indexer, attention: Mixer) -> Result<Vec<Block>> {
        indexer.check(self.parts.hidden)?;
        Ok([Mixer::Indexer(indexer), attention]
            .map(Block::Mixer)
            .into())
    }
}
