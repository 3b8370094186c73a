//! Where Jinja, as transformers sets it up, differs from minijinja.

use std::fmt::Write;

use minijinja::{
    Environment, Error, ErrorKind, Value,
    value::{Kwargs, ValueKind},
};

use super::python;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value)?)?));

    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", python::str);
    environment.add_filter("trim", trim);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_filter("items", items);
    environment.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
    });
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });
    environment
}

/// Reads every line ending as `\n`, and makes plain blocks of the `generation` tags, which only
/// mark what to train on.
pub(super) fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let pieces = source.split_inclusive("{%").map(|piece| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "with", 1),
            "endgeneration" => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.to_owned(),
        }
    });
    pieces.collect()
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn raise_exception(reason: String) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Refusal(reason)))
}

/// What the template said, if it was `raise_exception` that caused this error.
pub(super) fn refusal(error: &Error) -> Option<&str> {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    });
    causes
        .find_map(|cause| cause.downcast_ref())
        .map(|Refusal(reason)| reason.as_str())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map_err(|_| {
        Error::new(
            ErrorKind::InvalidOperation,
            format!("{format:?} is not a date format"),
        )
    })?;
    Ok(text)
}

/// `json.dumps`, where Jinja's own filter would escape HTML and sort the keys.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ascii = options
        .get::<Option<bool>>("ensure_ascii")?
        .or(ensure_ascii)
        == Some(true);
    let sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    options.assert_all_used()?;
    python::Style {
        json: true,
        ascii,
        sort_keys,
        indent,
        comma,
        colon,
    }
    .print(value)
}

fn trim(value: &Value, characters: Option<&str>) -> Result<String, Error> {
    let unwanted = |c: char| characters.map_or(c.is_whitespace(), |set| set.contains(c));
    Ok(python::str(value)?.trim_matches(unwanted).to_owned())
}

/// In Jinja, what is undefined is empty.
fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() {
        Ok(0)
    } else {
        minijinja::filters::length(value)
    }
}

fn items(value: &Value) -> Result<Value, Error> {
    if value.is_undefined() {
        Ok(Vec::<Value>::new().into())
    } else {
        minijinja::filters::items(value)
    }
}
