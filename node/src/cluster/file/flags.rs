//! The keys that stand for flags of the commands that load a model.

use partita_engine::ExpertsOn;

use super::{
    Mistake, Reader, Table,
    values::{Parsed, as_flag, count, number, size, word},
};
use crate::{
    cluster::{LoadSettings, RankSpec, spec::Start},
    limits::MAX_RANKS,
};

pub(super) const KEYS: &[&str] = &[
    "ranks",
    "shares",
    "threads",
    "device",
    "gpu_memory",
    "experts",
    "context",
    "kv_memory",
    "kv_format",
    "chunk",
    "quantize",
    "speculate",
    "draft_model",
    "invite",
];

pub(super) fn load_settings(top: &Table, reader: &Reader) -> Result<LoadSettings, Mistake> {
    Ok(LoadSettings {
        threads: top.get("threads", count)?,
        device: top.get("device", as_flag)?,
        gpu_memory: top.get("gpu_memory", size)?,
        experts: top.get("experts", experts_on)?,
        context: top.get("context", count)?,
        kv_memory: top.get("kv_memory", size)?,
        kv_format: top.get("kv_format", as_flag)?,
        chunk: top.get("chunk", count)?,
        quantize: top.get("quantize", as_flag)?,
        speculate: top.get("speculate", as_flag)?,
        draft_model: top.get("draft_model", |name| reader.model(name))?,
        invite: top.flag("invite")?.unwrap_or(false),
    })
}

fn experts_on(text: &str) -> Parsed<ExpertsOn> {
    Ok(match word(&["auto", "cpu", "gpu"])(text)? {
        "cpu" => ExpertsOn::Cpu,
        "gpu" => ExpertsOn::Gpu,
        _ => ExpertsOn::Auto,
    })
}

/// The ranks on this machine that `ranks` or `shares` asks for, in a file that `lists` none.
pub(super) fn simulated_ranks(top: &Table, lists: bool) -> Result<Option<Vec<RankSpec>>, Mistake> {
    if top.is_array("ranks") {
        let mistake = Mistake::new(top.span("ranks"), "`ranks` is a number, not a list");
        return Err(mistake.help("did you mean `rank`?"));
    }
    let (key, shares) = match (top.get("ranks", rank_count)?, top.list("shares", number)?) {
        (None, None) => return Ok(None),
        (Some(ranks), None) => ("ranks", vec![1.0; ranks]),
        (None, Some(shares)) => ("shares", shares),
        (Some(_), Some(_)) => {
            let mistake = Mistake::new(top.span("shares"), "`shares` makes a rank for each share");
            return Err(mistake.help("remove `ranks`"));
        }
    };
    if lists {
        let problem = format!("`{key}` makes ranks on this machine, in place of any [[rank]]");
        return Err(Mistake::new(top.span(key), problem).help("remove one or the other"));
    }
    let rank = |(index, share): (usize, f64)| {
        let start = if index == 0 {
            Start::Inside
        } else {
            Start::Loopback
        };
        RankSpec {
            share: Some(share),
            ..RankSpec::new(index.to_string(), start)
        }
    };
    Ok(Some(shares.into_iter().enumerate().map(rank).collect()))
}

fn rank_count(text: &str) -> Parsed<usize> {
    match count(text)? {
        ranks @ ..=MAX_RANKS => Ok(ranks),
        ranks => Err(format!("a cluster has 1 to {MAX_RANKS} ranks, not {ranks}")),
    }
}
