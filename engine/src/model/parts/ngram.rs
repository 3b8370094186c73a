//! An n-gram embedding and its table, as Qwen stores them.

use super::Parts;
use crate::{
    checkpoint::{Loader, Name},
    error::{Result, ensure},
    model::{
        NgramEmbedding, NgramTable, Norm,
        mixers::{MAX_NGRAM, MAX_TAPS},
        ngram_table::NgramHead,
    },
    weights::Matrix,
};

const LAYERS: Name = ["ple_layer_ids", "ple.layers"];
const WIDTH: Name = ["ple_embed_dim", "embedding_length_per_layer_input"];
const END_TOKEN: Name = ["eos_token_id", "ple.eos_token_id"];
/// Each costs a read for every token. Published models have 8.
const MAX_HEADS_PER_LENGTH: usize = 64;
/// Published models have up to 512.
const MAX_PARTS: usize = 4096;
/// Of one head. Published models have 20 million.
const MAX_ROWS: usize = 1 << 32;

/// The settings of a model's n-gram embedding.
pub(crate) struct NgramParts<'a> {
    parts: &'a Parts<'a>,
    /// The index of the layer that starts with it.
    pub layer: usize,
    /// Tokens in the longest n-gram.
    length: usize,
    heads: usize,
    /// Of a row of the table.
    head_size: usize,
}

impl<'a> NgramParts<'a> {
    /// `None` if the model has none.
    pub(crate) fn new(parts: &'a Parts) -> Result<Option<Self>> {
        let (settings, layers) = (parts.settings, parts.layers()?);
        let first = settings.container.pick([1, 0]);
        let layer = match settings.one_or_many::<usize>(LAYERS)?[..] {
            [] => return Ok(None),
            [layer] if (first..first + layers).contains(&layer) => layer - first,
            [_] => return Err(settings.invalid(LAYERS, format!("there are {layers} layers"))),
            _ => return Err(settings.unsupported(LAYERS, "one layer with n-grams")),
        };
        let length = settings.within(["ngram_size", "ple.ngram_size"], 2..=MAX_NGRAM)?;
        let per_length = ["heads_per_ngram", "ple.heads_per_ngram"];
        let heads = (length - 1) * settings.within(per_length, 1..=MAX_HEADS_PER_LENGTH)?;
        // GGUF has the width of one head.
        let width = settings.size_or(WIDTH, parts.hidden)? * settings.container.pick([1, heads]);
        if !width.is_multiple_of(heads) {
            return Err(settings.invalid(WIDTH, format!("the {heads} heads must divide it")));
        }
        Ok(Some(Self {
            parts,
            layer,
            length,
            heads,
            head_size: width / heads,
        }))
    }

    /// The block of `layer`, in a model of so many `streams`.
    pub(crate) fn load(&self, layer: &Loader, streams: usize) -> Result<NgramEmbedding> {
        let (parts, inputs) = (self.parts, self.heads * self.head_size);
        let width = streams * parts.hidden;
        let tensor =
            |[name, gguf]: Name| layer.at([&format!("ple.{name}"), &format!("ple_{gguf}")]);
        let count = ["ple_conv_kernel_size", "ple.conv_kernel"];
        let count = parts.settings.within(count, 1..=MAX_TAPS)?;
        let by_channel = tensor(["conv1d"; 2])
            .weight()
            .values(&[width, count], 0.1)?;
        let taps = (0..count).flat_map(|tap| by_channel[tap..].iter().step_by(count).copied());
        Ok(NgramEmbedding {
            norm: Norm::none(inputs),
            key: tensor(["key_proj", "key"]).linear(width, inputs, false)?,
            value: tensor(["value_proj", "value"]).linear(parts.hidden, inputs, false)?,
            key_norm: parts.norm(tensor(["norm_key"; 2]), width)?,
            stream_norm: parts.norm(tensor(["norm_query"; 2]), width)?,
            convolution_norm: parts.norm(tensor(["norm_conv"; 2]), width)?,
            taps: taps.collect(),
            dilation: self.length,
            streams,
        })
    }

    /// The table of the block of `layer`.
    pub(crate) fn table(&self, layer: &Loader) -> Result<NgramTable> {
        let (settings, place) = (self.parts.settings, layer.at(["ple.ple_embedding", ""]));
        let constants = |[name, key]: Name, count: usize| {
            if !settings.is_gguf() {
                return place.at([name, ""]).integers(&[count]);
            }
            match settings.require::<Vec<i64>>(["", key])? {
                all if all.len() == count => Ok(Some(all)),
                _ => Err(settings.invalid(["", key], format!("it must have {count} values"))),
            }
        };
        let multipliers = constants(["layer_multipliers", "ple.layer_multipliers"], self.length)?;
        let firsts = constants(["ngram_heads_offsets", "ple.head_offsets"], self.heads)?;
        let counts = constants(
            ["ngram_heads_vocab_sizes", "ple.head_vocab_sizes"],
            self.heads,
        )?;
        let heads = match firsts.zip(counts) {
            Some((firsts, counts)) => Vec::from_iter(firsts.into_iter().zip(counts).map(head)),
            None => self.made_up_heads()?,
        };
        let ends = heads.iter().map(|it| it.first_row.saturating_add(it.rows));
        let needed = ends.max().unwrap_or(0);
        let parts = self.table_parts(&place, needed)?;
        let stored: usize = parts.iter().map(Matrix::rows).sum();
        ensure(
            needed <= stored && heads.iter().all(|it| (1..=MAX_ROWS).contains(&it.rows)),
            format_args!("the heads of the n-gram table do not lie within its {stored} rows"),
        )?;
        let end_token = settings.one_or_many(END_TOKEN)?.first().copied();
        let made_up = (1..=self.length as i64).map(|place| place * 0x0013_c6ef_372f + 2);
        Ok(NgramTable {
            parts,
            multipliers: multipliers.unwrap_or_else(|| made_up.collect()),
            heads,
            end_token: end_token.ok_or_else(|| settings.invalid(END_TOKEN, "n-grams need it"))?,
        })
    }

    /// For random weights.
    fn made_up_heads(&self) -> Result<Vec<NgramHead>> {
        let rows = (self.parts.settings).within(["ngram_vocab_size_base", ""], 1..=MAX_ROWS)?;
        let firsts = (0..).step_by(rows).take(self.heads);
        Ok(Vec::from_iter(
            firsts.map(|first_row| NgramHead { first_row, rows }),
        ))
    }

    /// GGUF has the table whole, and safetensors have it whole or in parts.
    fn table_parts(&self, place: &Loader, needed: usize) -> Result<Vec<Matrix>> {
        let stem = match self.parts.settings.is_gguf() {
            true => self.parts.root.at(["", "per_layer_token_embd"]),
            false => place.at(["ngram_embedding", ""]),
        };
        let parts = (0..MAX_PARTS).map(|index| stem.at([&format!("shard_{index}"), "shard"]));
        let mut places = Vec::from_iter(parts.take_while(|part| part.weight().exists()));
        if places.is_empty() {
            places.push(stem.clone());
        }
        let load = |place: &Loader| {
            let rows = place.weight().stored_shape().and_then(<[_]>::first);
            let shape = [rows.copied().unwrap_or(needed), self.head_size];
            place
                .weight()
                .table(shape, &stem.at(["weight_scale", "scale"]))
        };
        places.iter().map(load).collect()
    }
}

/// Negative numbers become too large to pass.
fn head((first_row, rows): (i64, i64)) -> NgramHead {
    let [first_row, rows] = [first_row, rows].map(|it| it.try_into().unwrap_or(usize::MAX));
    NgramHead { first_row, rows }
}
