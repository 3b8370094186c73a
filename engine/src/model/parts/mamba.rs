//! Mamba-2 mixers.

use serde_json::Value;

use super::Parts;
use crate::{
    checkpoint::{Loader, Name, Settings},
    error::Result,
    limits::MAX_HEADS,
    model::{
        Mamba, Norm,
        mixers::{MAX_STATE_SIZE, MAX_TAPS},
    },
    weights::Linear,
};

const GROUPS: Name = ["n_groups", "ssm.group_count"];

pub(crate) fn mamba(parts: &Parts, norm: Norm, place: &Loader) -> Result<Mamba> {
    let (settings, hidden) = (parts.settings, parts.hidden);
    settings.expect_neutral(["mamba_hidden_act", ""], "silu")?;
    let heads = settings.within(["mamba_num_heads", "ssm.time_step_rank"], 1..=MAX_HEADS)?;
    let head_size = match settings.is_gguf() {
        true => settings.size(["", "ssm.inner_size"])?.div_ceil(heads),
        false => settings.within(["mamba_head_dim", ""], 1..=4096)?,
    };
    let groups = settings.size(GROUPS)?;
    if !heads.is_multiple_of(groups) {
        return Err(settings.invalid(GROUPS, format!("it must divide the {heads} heads")));
    }
    let state_size = settings.within(["ssm_state_size", "ssm.state_size"], 1..=MAX_STATE_SIZE)?;
    let taps = settings.within(["conv_kernel", "ssm.conv_kernel"], 1..=MAX_TAPS)?;
    let biased = settings.flag(["use_bias", ""])?;
    let inner = heads * head_size;
    let channels = inner + 2 * groups * state_size;

    let convolution = place.at(["conv1d", "ssm_conv1d"]);
    let per_head = |name| place.at(name).values(&[heads], 0.0);
    let gain_shape = settings
        .container
        .pick([[1, inner], [groups, inner / groups]]);
    let gain = place
        .at(["norm", "ssm_norm"])
        .weight()
        .values(&gain_shape, 1.0)?;
    Ok(Mamba {
        input: place
            .at(["in_proj", "ssm_in"])
            .linear(inner + channels + heads, hidden, biased)?,
        convolution: Linear {
            weight: convolution.weight().plain(&[channels, taps])?,
            bias: convolution.bias(&[channels], settings.flag(["use_conv_bias", ""])?)?,
        },
        heads,
        head_size,
        groups,
        state_size,
        step_bias: per_head(["dt_bias", "ssm_dt.bias"])?,
        step_limit: step_limit(settings)?,
        decay: decays(parts, place, heads)?,
        skip: per_head(["D", "ssm_d"])?,
        gated_norm: Norm {
            gain,
            epsilon: norm.epsilon,
        },
        output: place
            .at(["out_proj", "ssm_out"])
            .linear(hidden, inner, biased)?,
        norm,
    })
}

/// Each head's `-exp(A_log)`, which is what GGUF stores.
pub(super) fn decays(parts: &Parts, place: &Loader, heads: usize) -> Result<Vec<f32>> {
    let mut decays = place.at(["A_log", "ssm_a"]).values(&[heads], 0.0)?;
    if !parts.settings.is_gguf() {
        decays.iter_mut().for_each(|it| *it = -it.exp());
    }
    Ok(decays)
}

fn step_limit(settings: &Settings) -> Result<[f32; 2]> {
    let name = ["time_step_limit", ""];
    let Some(ends) = settings.get::<[Value; 2]>(name)? else {
        return Ok([0.0, f32::INFINITY]);
    };
    let number = |end: Value| match end["__float__"] == "Infinity" {
        true => Some(f32::INFINITY),
        false => end.as_f64().map(|end| end as f32),
    };
    match ends.map(number) {
        [Some(low), Some(high)] if low.is_finite() && low <= high => Ok([low, high]),
        _ => Err(settings.invalid(name, "it must be two numbers, the lower one first")),
    }
}
