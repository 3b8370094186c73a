//! Values as people type them. Each refusal shows a value that would do.

use std::{ops::RangeInclusive, str::FromStr, time::Duration};

use bytesize::ByteSize;

use crate::Split;

pub(super) type Parsed<T> = Result<T, String>;

pub(super) fn text(text: &str) -> Parsed<String> {
    if text.is_empty() {
        Err("this is empty: fill it in, or remove the line".into())
    } else {
        Ok(text.into())
    }
}

pub(super) fn count(text: &str) -> Parsed<usize> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("`{text}` is not a whole number from 1 up"))
}

pub(super) fn index_from_0(text: &str) -> Parsed<usize> {
    text.parse()
        .map_err(|_| format!("`{text}` is not a whole number from 0 up"))
}

pub(super) fn split(text: &str) -> Parsed<Split> {
    word(&["auto", "layers", "experts", "tensor"])(text)?
        .parse()
        .map_err(|cause: crate::Error| cause.to_string())
}

/// What the flag of the same name takes.
pub(super) fn as_flag<T: FromStr<Err: ToString>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|cause: T::Err| cause.to_string())
}

/// Bytes a second. As everywhere, `B` is a byte, and `b` or `bit` a bit.
pub(super) fn rate(text: &str) -> Parsed<f64> {
    let refusal = || format!("`{text}` is not a speed such as \"60 GB/s\" or \"10 Gbit/s\"");
    let amount = text
        .strip_suffix("/s")
        .or_else(|| text.strip_suffix("ps"))
        .ok_or_else(refusal)?;
    let bits = amount
        .strip_suffix("bit")
        .or_else(|| amount.strip_suffix('b'));
    let bytes = ByteSize::from_str(bits.unwrap_or(amount).trim())
        .map_err(|_| refusal())?
        .0 as f64;
    Ok(if bits.is_some() { bytes / 8.0 } else { bytes })
}

pub(super) fn number(text: &str) -> Parsed<f64> {
    text.parse()
        .map_err(|_| format!("`{text}` is not a number such as 1 or 2.5"))
}

pub(super) fn size(text: &str) -> Parsed<u64> {
    // Nobody means so few bytes.
    if text
        .parse()
        .is_ok_and(|bare: f64| bare > 0.0 && bare < 1000.0)
    {
        return Err(format!(
            "{text} of what? Give the unit, as in \"{text} GiB\""
        ));
    }
    let size = ByteSize::from_str(text).map(|size| size.0);
    size.map_err(|_| format!("`{text}` is not a size such as \"20 GiB\" or \"1.5GB\""))
}

pub(super) fn duration(text: &str) -> Parsed<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_lowercase().as_str() {
        "us" | "µs" => Some(1e-6),
        "ms" => Some(1e-3),
        "" | "s" | "sec" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "minute" | "minutes" => Some(60.0),
        _ => None,
    };
    let seconds = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(unit)
        .map(|(number, unit)| number * unit);
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .ok_or_else(|| format!("`{text}` is not a time such as \"5 s\" or \"800 ms\""))
}

pub(super) fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(format!(
            "`{text}` is not a port or a range such as \"7400-7409\""
        )),
    }
}

/// One of `words`, in either letter case.
pub(super) fn word(words: &[&'static str]) -> impl Fn(&str) -> Parsed<&'static str> {
    move |text| {
        let found = words
            .iter()
            .copied()
            .find(|word| word.eq_ignore_ascii_case(text));
        found.ok_or_else(|| format!("`{text}` is not known here: {}", suggest(text, words)))
    }
}

/// Names the one of `known` that `typed` was likely meant to be, or else all of them.
pub(super) fn suggest(typed: &str, known: &[&str]) -> String {
    let likeness = |word: &str| strsim::jaro_winkler(&typed.to_lowercase(), word);
    let nearest = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|word| likeness(word) > 0.8) {
        Some(word) => format!("did you mean `{word}`?"),
        None => format!("use one of {}", known.join(", ")),
    }
}
