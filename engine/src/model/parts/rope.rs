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

const SHARE: Name = ["partial_rotary_factor", ""];
pub(super) const ROTATED: Name = ["rotary_dim", "rope.dimension_count"];
/// DeepSeek's files have a tenth of `mscale_all_dim` here.
const LOG_MULTIPLIER: Name = ["", "yarn_log_multiplier"];

fn scaling_of(settings: &Settings) -> Result<Settings> {
    match settings.section(["rope_scaling", "rope.scaling"])? {
        scaling if scaling.is_empty() => settings.section(["rope_parameters", "rope.scaling"]),
        scaling => Ok(scaling),
    }
}

fn kind_key(scaling: &Settings) -> Name<'static> {
    if scaling.has(["rope_type", ""]) {
        ["rope_type", ""]
    } else {
        ["type"; 2]
    }
}

/// Rope over whole heads.
pub(super) fn rope(parts: &Parts, head_size: usize) -> Result<Rope> {
    let settings = parts.settings;
    for section in [settings, &scaling_of(settings)?] {
        section.expect_neutral(SHARE, 1)?;
    }
    settings.expect_neutral(["", ROTATED[1]], head_size)?;
    partial_rope(parts, head_size)
}

/// Rope over as much of each head as the settings say.
pub(super) fn partial_rope(parts: &Parts, head_size: usize) -> Result<Rope> {
    let (settings, scaling) = (parts.settings, scaling_of(parts.settings)?);
    scaling.expect_neutral(LOG_MULTIPLIER, 0)?;
    let (size, section, name) = match [&scaling, settings].into_iter().find(|it| it.has(SHARE)) {
        Some(section) => (
            (section.positive(SHARE)? * head_size as f64) as usize,
            section,
            SHARE,
        ),
        None => (settings.size_or(ROTATED, head_size)?, settings, ROTATED),
    };
    if !(2..=head_size).contains(&size) || !size.is_multiple_of(2) {
        return Err(section.invalid(
            name,
            format!("rope needs an even part of the heads of {head_size}"),
        ));
    }
    rope_over(parts, size)
}

/// What YaRN multiplies all of latent attention's scores by.
pub(super) fn score_growth(settings: &Settings) -> Result<f64> {
    let scaling = scaling_of(settings)?;
    if scaling.get::<String>(kind_key(&scaling))?.as_deref() != Some("yarn") {
        return Ok(1.0);
    }
    let weight = scaling
        .get::<f64>(["mscale_all_dim", LOG_MULTIPLIER[1]])?
        .unwrap_or(0.0);
    let rate = settings.container.pick([0.1 * weight, weight]);
    Ok((1.0 + rate * scaling.positive(FACTOR)?.max(1.0).ln()).powi(2))
}

/// Gemma's rope, which differs between sliding layers and the others. In those, only the fastest
/// pairs of a head turn.
pub(crate) fn rope_of_layer(parts: &Parts, slides: bool, head_size: usize) -> Result<Rope> {
    let (kind, suffix) = if slides {
        ("sliding_attention", "_swa")
    } else {
        ("full_attention", "")
    };
    let own = parts.settings.section(["rope_parameters", "rope"])?;
    let own = if own.is_gguf() {
        own
    } else {
        own.section([kind, ""])?
    };
    own.expect_neutral(["", &format!("dimension_count{suffix}")], head_size)?;
    own.expect_neutral(["", "scaling.type"], "none")?;
    let base = own.positive(["rope_theta", &format!("freq_base{suffix}")])?;
    let mut frequencies = geometric(base, head_size);
    match own.get::<String>(["rope_type", ""])?.as_deref() {
        None | Some("default") => {}
        Some("proportional") => {
            stretch(&mut frequencies, own.positive_or(FACTOR, 1.0)?, |_, _| 1.0);
            let turning = (own.positive_or(SHARE, 1.0)? * head_size as f64 / 2.0) as usize;
            frequencies
                .iter_mut()
                .skip(turning)
                .for_each(|it| *it = 0.0);
        }
        Some(_) => return Err(own.unsupported(["rope_type", ""], "default and proportional")),
    }
    if !slides {
        divide_as_stored(parts, &mut frequencies)?;
    }
    Ok(Rope {
        frequencies: frequencies.into_iter().map(|it| it as f32).collect(),
        magnitude: 1.0,
    })
}

fn geometric(base: f64, size: usize) -> Vec<f64> {
    let frequency = |pair: usize| base.powf(-2.0 * pair as f64 / size as f64);
    (0..size / 2).map(frequency).collect()
}

/// GGUF has Llama 3's scaling, and Gemma's, as a tensor of divisors.
fn divide_as_stored(parts: &Parts, frequencies: &mut [f64]) -> Result<()> {
    let divisors = parts.root.at(["", "rope_freqs"]).weight();
    if parts.settings.is_gguf() && divisors.exists() {
        let divisors = divisors.values(&[frequencies.len()], 1.0)?;
        let pairs = frequencies.iter_mut().zip(divisors);
        pairs.for_each(|(frequency, divisor)| *frequency /= f64::from(divisor));
    }
    Ok(())
}

/// Rope over `size` values. Sections for images change nothing, since text has one position.
pub(super) fn rope_over(parts: &Parts, size: usize) -> Result<Rope> {
    let (settings, scaling) = (parts.settings, scaling_of(parts.settings)?);
    scaling.expect_neutral(["full_attention", "alpha"], ())?;
    settings.expect_neutral(["", "attention.rope_pattern"], ())?;
    let base = settings.positive_or(["rope_theta", "rope.freq_base"], 10_000.0)?;
    let base = scaling.positive_or(["rope_theta", ""], base)?;
    settings.expect_neutral(["", "rope.freq_base_swa"], base)?;
    scaled_rope(parts, size, base, &scaling)
}

/// DeepSeek-V4's two ropes over `size` values: for layers that see only a window, and for the
/// others. Only the second is stretched, and its magnitude stays 1.
pub(super) fn compressed_ropes(parts: &Parts, size: usize) -> Result<[Rope; 2]> {
    let (settings, scaling) = (parts.settings, scaling_of(parts.settings)?);
    let base = ["rope_theta", "rope.freq_base"];
    let own = [
        scaling.section(["main"; 2])?,
        scaling.section(["compress"; 2])?,
    ];
    if own.iter().all(|it| !it.is_empty()) {
        let [main, compress] = own.map(|it| scaled_rope(parts, size, it.positive(base)?, &it));
        return Ok([main?, compress?]);
    }
    let main = scaled_rope(parts, size, settings.positive_or(base, 10_000.0)?, &own[0])?;
    let base = settings.positive(["compress_rope_theta", "attention.compress_rope_freq_base"])?;
    let magnitude = scaling.positive_or(["attention_factor", ""], 1.0)? as f32;
    let compress = scaled_rope(parts, size, base, &scaling)?;
    Ok([
        main,
        Rope {
            magnitude,
            ..compress
        },
    ])
}

fn scaled_rope(parts: &Parts, size: usize, base: f64, scaling: &Settings) -> Result<Rope> {
    let (settings, mut frequencies) = (parts.settings, geometric(base, size));
    let context = settings.positive(CONTEXT)?;
    let original = scaling.positive_or(ORIGINAL_CONTEXT, context)?;
    let original = settings.positive_or([ORIGINAL_CONTEXT[0], ""], original)?;
    let kind = kind_key(scaling);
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
        Some("llama3") => llama3(&mut frequencies, scaling, original)?,
        Some("yarn") => {
            let factor = scaling.positive_or(FACTOR, context / original)?;
            yarn(&mut frequencies, scaling, factor, base, original)?;
            magnitude *= yarn_magnitude(scaling, factor)?;
        }
        Some(_) => return Err(scaling.unsupported(kind, "default, linear, llama3 and yarn")),
    }

    divide_as_stored(parts, &mut frequencies)?;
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
        // GGUF leaves out `mscale`, which every published model sets to `mscale_all_dim`.
        None if scaling
            .get(LOG_MULTIPLIER)?
            .is_some_and(|it: f64| it != 0.0) =>
        {
            1.0
        }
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
