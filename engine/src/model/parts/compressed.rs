//! Compressed attention blocks, as DeepSeek-V4 stores them.

use super::{
    IndexerParts, Parts,
    attention::{HEADS, KV_HEADS},
    latent::{QUERY_RANK, ROPE_SIZE},
    rope::compressed_ropes,
};
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    limits::MAX_HEADS,
    model::{
        Block, CompressedAttention, Compressor, Mixer, MixerKind, QueryUp, Rope, Rotary,
        mixers::{MAX_ENTRY_SIZE, MAX_RATIO, MAX_WINDOW},
    },
};

const RATIOS: Name = ["compress_ratios", "attention.compress_ratios"];
const LAYER_TYPES: Name = ["layer_types", ""];
const GROUPS: Name = ["o_groups", "attention.output_group_count"];

/// What a layer sees beyond its window.
#[derive(Clone, Copy)]
enum Reach {
    Nothing,
    /// The entries that an indexer selects, each of so many tokens and as many before them.
    Selected(usize),
    /// All entries, each of so many tokens.
    All(usize),
}

/// What the compressed attention blocks of a model share.
pub(crate) struct CompressedParts<'a> {
    parts: &'a Parts<'a>,
    indexers: IndexerParts<'a>,
    heads: usize,
    head_size: usize,
    /// For the layers that see only their window, and for the others.
    ropes: [Rope; 2],
    layers: Vec<Reach>,
}

impl<'a> CompressedParts<'a> {
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        let settings = parts.settings;
        settings.expect_neutral(KV_HEADS, 1)?;
        let head_size = parts.in_runs(["head_dim", "attention.key_length"], MAX_ENTRY_SIZE)?;
        let indexers = IndexerParts::new(parts)?;
        let rope_size = match settings.get::<f64>(["partial_rotary_factor", ""])? {
            Some(share) => (share * head_size as f64) as usize,
            None => settings.size(ROPE_SIZE)?,
        };
        if !(2..=head_size.min(indexers.size)).contains(&rope_size) || rope_size % 2 == 1 {
            return Err(settings.invalid(ROPE_SIZE, "rope needs an even part of each head"));
        }
        Ok(Self {
            parts,
            indexers,
            heads: settings.within(HEADS, 1..=MAX_HEADS)?,
            head_size,
            ropes: compressed_ropes(parts, rope_size)?,
            layers: reaches(parts)?,
        })
    }

    /// The block of the layer `index`, after its indexer if it has one.
    pub(crate) fn load(&self, index: usize, layer: &Loader) -> Result<Vec<Block>> {
        let mut block = self.over_window(layer)?;
        let reach = self.layers[index];
        if let Reach::Selected(ratio) | Reach::All(ratio) = reach {
            let (stem, size) = (["attn", "attn"], self.head_size);
            let overlaps = matches!(reach, Reach::Selected(_));
            block.rotary = rotary(&self.ropes[1], size);
            block.compressor = Some(self.compressor(layer, stem, size, ratio, overlaps)?);
        }
        block.check(self.parts.hidden)?;
        let Reach::Selected(ratio) = reach else {
            return Ok(vec![Block::Mixer(Mixer::Compressed(block))]);
        };
        let (stem, indexers) = (["attn.indexer", "indexer"], &self.indexers);
        block.selection = Some(indexers.selection(ratio, 1)?);
        let keys = self.compressor(layer, stem, indexers.size, ratio, true)?;
        let (norm, place) = (&block.query_up.norm, layer.at(stem));
        let indexer = indexers.sharing_queries(&block, &block.query, norm, keys, &place)?;
        indexers.before(indexer, Mixer::Compressed(block))
    }

    fn over_window(&self, layer: &Loader) -> Result<CompressedAttention> {
        let (parts, heads, size) = (self.parts, self.heads, self.head_size);
        let (settings, hidden, place) = (parts.settings, parts.hidden, layer.at(["attn", ""]));
        let (rank, groups) = (settings.size(QUERY_RANK)?, settings.size(GROUPS)?);
        if !heads.is_multiple_of(groups) {
            return Err(settings.invalid(GROUPS, format!("it must divide the {heads} heads")));
        }
        let outputs =
            groups * parts.in_runs(["o_lora_rank", "attention.output_lora_rank"], 1 << 16)?;
        let linear = |name, rows, columns| place.at(name).linear(rows, columns, false);
        // transformers shortens this name when it saves a model.
        let key_norm = Some(place.at(["norm", ""])).filter(|it| it.weight().exists());
        let key_norm = key_norm.unwrap_or(place.at(["kv_norm", "attn_kv_a_norm"]));
        let window = ["sliding_window", "attention.sliding_window"];
        Ok(CompressedAttention {
            norm: parts.norm(layer.at(["attn_norm"; 2]), hidden)?,
            query: linear(["wq_a", "attn_q_a"], rank, hidden)?,
            query_up: QueryUp {
                norm: parts.norm(place.at(["q_norm", "attn_q_a_norm"]), rank)?,
                linear: linear(["wq_b", "attn_q_b"], heads * size, rank)?,
            },
            key: linear(["wkv", "attn_kv"], size, hidden)?,
            key_norm: parts.norm(key_norm, size)?,
            compressor: None,
            selection: None,
            group_output: linear(["wo_a", "attn_output_a"], outputs, heads / groups * size)?,
            output: linear(["wo_b", "attn_output_b"], hidden, outputs)?,
            groups,
            window: settings.within(window, 1..=MAX_WINDOW)?,
            sinks: place
                .at(["attn_sink", "attn_sinks.weight"])
                .values(&[heads], 0.0)?,
            rotary: rotary(&self.ropes[0], size),
        })
    }

    /// The compressor of the part of `layer` that is called `stem`, with entries of `size`.
    fn compressor(
        &self,
        layer: &Loader,
        [stem, gguf_stem]: Name,
        size: usize,
        ratio: usize,
        overlaps: bool,
    ) -> Result<Compressor> {
        let tensor = |[name, gguf]: Name| {
            layer.at([
                &format!("{stem}.compressor.{name}"),
                &format!("{gguf_stem}_compressor_{gguf}"),
            ])
        };
        let (width, hidden) = (if overlaps { 2 * size } else { size }, self.parts.hidden);
        Ok(Compressor {
            values: tensor(["wkv", "kv"]).linear(width, hidden, false)?,
            gates: Some(tensor(["wgate", "gate"]).linear(width, hidden, false)?),
            position_bias: tensor(["ape", "ape.weight"]).values(&[ratio, width], 0.0)?,
            ratio,
            overlaps,
            token_norm: None,
            norm: Some(self.parts.norm(tensor(["norm"; 2]), size)?),
            rotary: Some(rotary(&self.ropes[1], size)),
        })
    }
}

impl Parts<'_> {
    /// A size of up to `most` that compressed attention takes in whole runs.
    fn in_runs(&self, name: Name, most: usize) -> Result<usize> {
        let (size, run) = (self.settings.size(name)?, CompressedAttention::RUN);
        if size > most || !size.is_multiple_of(run) {
            let supported = format!("multiples of {run} up to {most}");
            return Err(self.settings.unsupported(name, supported));
        }
        Ok(size)
    }
}

/// `rope` on the end of a head of `size`.
fn rotary(rope: &Rope, size: usize) -> Rotary {
    Rotary {
        rope: rope.clone(),
        start: size - 2 * rope.frequencies.len(),
        interleaved: true,
    }
}

/// For each layer: by its kind, as transformers writes them, or by its ratio, as published.
fn reaches(parts: &Parts) -> Result<Vec<Reach>> {
    let (settings, layers) = (parts.settings, parts.layers()?);
    let rates = settings.section(["compress_rates"; 2])?;
    let ratio = |kind: &str, usual| match rates.has([kind, ""]) {
        true => rates.within([kind, ""], 1..=MAX_RATIO),
        false => Ok(usual),
    };
    let of_kind = |kind: String| match kind.as_str() {
        "sliding_attention" => Ok(Reach::Nothing),
        "compressed_sparse_attention" => ratio(&kind, 4).map(Reach::Selected),
        "heavily_compressed_attention" => ratio(&kind, 128).map(Reach::All),
        _ => Err(settings.unsupported(LAYER_TYPES, "sliding and compressed attention")),
    };
    let of_ratio = |ratio: usize| match ratio {
        0 => Ok(Reach::Nothing),
        4 => Ok(Reach::Selected(ratio)),
        128 => Ok(Reach::All(ratio)),
        _ => Err(settings.unsupported(RATIOS, "0, 4 and 128")),
    };
    settings.expect_neutral(["compress_rate_csa", ""], 4)?;
    settings.expect_neutral(["compress_rate_hca", ""], 128)?;
    let (name, listed): (_, Result<Vec<_>>) = match settings.get::<Vec<String>>(LAYER_TYPES)? {
        Some(kinds) => (LAYER_TYPES, kinds.into_iter().map(of_kind).collect()),
        None => {
            let ratios = settings.require::<Vec<usize>>(RATIOS)?.into_iter();
            (RATIOS, ratios.take(layers).map(of_ratio).collect())
        }
    };
    let listed = listed?;
    if listed.len() < layers {
        return Err(settings.invalid(name, format!("there are {layers} layers")));
    }
    Ok(listed)
}
