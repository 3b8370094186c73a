//! Rope's frequencies, and the ways of stretching them to a longer context.

use std::f64::consts::TAU;

use super::{CONTEXT, Parts};
use crate::{
    checkpoint::{Name, Settings},
    error::Result,
    model::Rope,
};

const FACTOR: Name = ["factor"; 2];
const ORIGINAL_CONTEXT: Name = [
    "original_max_position_embeddings",
    "original_context_length",
];

pub(super) fn rope(parts: &Parts, head_size: usize) -> Result<Rope> {
    let settings = parts.settings;
    let mut scaling = settings.section(["rope_scaling", "rope.scaling"])?;
    if scaling.is_empty() {
        scaling = settings.section(["rope_parameters", "rope.scaling"])?;
    }

    for section in [settings, &scaling] {
        section.expect_neutral(["partial_rotary_factor", ""], 1)?;
    }
    settings.expect_neutral(["", "rope.dimension_count"], head_size)?;
    for name in [["full_attention", "alpha"], ["mrope_section", ""]] {
        scaling.expect_neutral(name, ())?;
    }
    for name in ["rope.dimension_sections", "attention.rope_pattern"] {
        settings.expect_neutral(["", name], ())?;
    }
    let base = settings.positive_or(["rope_theta", "rope.freq_base"], 10_000.0)?;
    let base = scaling.positive_or(["rope_theta", ""], base)?;
    settings.expect_neutral(["", "rope.freq_base_swa"], base)?;
    let mut frequencies: Vec<f64> = (0..head_size / 2)
        .map(|i| base.powf(-2.0 * i as f64 / head_size as f64))
        .collect();

    let context = settings.positive(CONTEXT)?;
    let original = scaling.positive_or(ORIGINAL_CONTEXT, context)?;
    let original = settings.positive_or([ORIGINAL_CONTEXT[0], ""], original)?;
    let kind = if scaling.has(["rope_type", ""]) {
        ["rope_type", ""]
    } else {
        ["type"; 2]
    };
    let mut magnitude = scaling.positive_or(["", "attn_factor"], 1.0)?;
    match scaling.get::<String>(kind)?.as_deref() {
        // Old GGUF files give only a factor, which is linear.
        None if settings.is_gguf() => {
            let factor = settings.positive_or(["", "rope.scale_linear"], 1.0)?;
            stretch(
                &mut frequencies,
                scaling.positive_or(FACTOR, factor)?,
                |_, _| 1.0,
            );
        }
        None | Some("default" | "none") => {}
        Some("linear") => stretch(&mut frequencies, scaling.positive(FACTOR)?, |_, _| 1.0),
        Some("llama3") => llama3(&mut frequencies, &scaling, original)?,
        Some("yarn") => {
            let factor = scaling.positive_or(FACTOR, context / original)?;
            yarn(&mut frequencies, &scaling, factor, base, original)?;
            magnitude *= yarn_magnitude(&scaling, factor)?;
        }
        Some(_) => return Err(scaling.unsupported(kind, "default, linear, llama3 and yarn")),
    }

    // GGUF has Llama 3's scaling as a tensor of divisors.
    let divisors = parts.root.at(["", "rope_freqs"]).weight();
    if settings.is_gguf() && divisors.exists() {
        let divisors = divisors.values(&[head_size / 2], 1.0)?;
        frequencies
            .iter_mut()
            .zip(divisors)
            .for_each(|(f, divisor)| *f /= f64::from(divisor));
    }
    let frequencies: Vec<f32> = frequencies.into_iter().map(|f| f as f32).collect();
    if !frequencies
        .iter()
        .chain([&(magnitude as f32)])
        .all(|value| value.is_finite())
    {
        return Err(scaling.invalid(kind, "its settings give frequencies that are not finite"));
    }
    Ok(Rope {
        frequencies,
        magnitude: magnitude as f32,
    })
}

/// Moves each frequency towards itself divided by `factor`, by `share` of the way, from 0 to 1.
fn stretch(frequencies: &mut [f64], factor: f64, share: impl Fn(usize, f64) -> f64) {
    for (index, frequency) in frequencies.iter_mut().enumerate() {
        let share = share(index, *frequency).clamp(0.0, 1.0);
        *frequency *= 1.0 - share + share / factor;
    }
}

/// Stretches the frequencies that turn few times in the original context.
fn llama3(frequencies: &mut [f64], scaling: &Settings, original: f64) -> Result<()> {
    let low = scaling.positive(["low_freq_factor", ""])?;
    let high = scaling.positive(["high_freq_factor", ""])?;
    let share = |_, frequency| (high - original * frequency / TAU) / (high - low);
    stretch(frequencies, scaling.positive(FACTOR)?, share);
    Ok(())
}

/// The same, but with a ramp that is linear in the frequency's index.
fn yarn(
    frequencies: &mut [f64],
    scaling: &Settings,
    factor: f64,
    base: f64,
    original: f64,
) -> Result<()> {
    scaling.expect_neutral(["", "yarn_ext_factor"], 1)?;
    scaling.expect_neutral(["", "yarn_log_multiplier"], 0)?;
    let count = frequencies.len() as f64;
    let index_with = |turns: f64| count * (original / (turns * TAU)).ln() / base.ln();
    let mut low = index_with(scaling.positive_or(["beta_fast", "yarn_beta_fast"], 32.0)?);
    let mut high = index_with(scaling.positive_or(["beta_slow", "yarn_beta_slow"], 1.0)?);
    if scaling.get(["truncate", "yarn_truncate"])?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(2.0 * count - 1.0));
    let length = if low == high { 0.001 } else { high - low };
    stretch(frequencies, factor, |index, _| {
        (index as f64 - low) / length
    });
    Ok(())
}

fn yarn_magnitude(scaling: &Settings, factor: f64) -> Result<f64> {
    let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let weight = |key| Ok::<_, crate::Error>(scaling.get([key, ""])?.filter(|x: &f64| *x != 0.0));
    let usual = match weight("mscale")?.zip(weight("mscale_all_dim")?) {
        Some((own, all)) => growth(own) / growth(all),
        None => growth(1.0),
    };
    // GGUF has one key for `attention_factor`, the whole magnitude, and for `attn_factor`, which
    // transformers ignores. Only the first is above 1 in practice.
    let given = scaling.positive_or(["attention_factor", "yarn_attn_factor"], usual)?;
    Ok(if scaling.is_gguf() && given <= 1.0 {
        usual
    } else {
        given
    })
}
