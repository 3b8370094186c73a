//! Any request to any of the APIs gets an answer or a client's error, in several styles.
//!
//! An input edits a valid request, so that it reaches the templates and the schemas' compiler.

#![no_main]
#![allow(dead_code, unused_imports, reason = "the HTTP layer is not used")]

#[path = "../../node/src/bin/partita/styles/tests/families.rs"]
mod families;
#[path = "../../node/src/bin/partita/server/mod.rs"]
mod server;
#[path = "../../node/src/bin/partita/styles/mod.rs"]
mod styles;

use std::sync::{Arc, LazyLock};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use self::{
    families::Family,
    server::{
        api::{Endpoint, Overrides, Service},
        error::ApiError,
    },
};

/// One for each kind of grammar.
const STYLES: [&str; 5] = ["Hermes", "Qwen3-Coder", "Gemma 4", "Mistral", "Harmony"];
const MAX_EDITS: usize = 12;
const MAX_DEPTH: usize = 5;

/// A request for each path, and `words` and `values` to edit them with.
static SEEDS: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("requests.json")).unwrap());

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

static SERVICES: LazyLock<[Arc<Service>; 5]> = LazyLock::new(|| {
    let coordinator = RUNTIME.block_on(partita::testing::tiny_model().threads(1).start());
    let coordinator = coordinator.unwrap();
    STYLES.map(|name| {
        let overrides = Overrides {
            chat_template: Some(Family::named(name).template()),
            ..Overrides::default()
        };
        Service::new(&coordinator, overrides).unwrap()
    })
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = fuzz(&mut Unstructured::new(bytes));
});

fn fuzz(input: &mut Unstructured) -> Result<()> {
    let service = input.choose(&*SERVICES)?;
    let seed = choose(input, "requests")?;
    let endpoint = Endpoint::at(seed["path"].as_str().unwrap()).unwrap();
    let mut body = seed["body"].clone();
    for _ in 0..input.int_in_range(0..=MAX_EDITS)? {
        edit(&mut body, input)?;
    }
    // Generating is slow, so it is rare and short. An input that has run out gives zeros.
    let is_short = |key| body[key] == seed["body"][key];
    let limits = [
        "max_tokens",
        "max_completion_tokens",
        "max_output_tokens",
        "n",
    ];
    let generates = input.arbitrary::<u8>()? == 1 && limits.into_iter().all(is_short);
    let answer = async {
        let request = service.admit(endpoint, body.to_string().into()).await?;
        if generates {
            service.start(request).await?.whole().await?;
        }
        Ok::<_, ApiError>(())
    };
    if let Err(error) = RUNTIME.block_on(answer) {
        assert!(error.status.is_client_error(), "{}: {body}", error.message);
    }
    Ok(())
}

fn choose(input: &mut Unstructured, list: &str) -> Result<&'static Value> {
    input.choose(SEEDS[list].as_array().unwrap())
}

fn word(input: &mut Unstructured) -> Result<String> {
    match input.ratio(1, 8)? {
        true => input.arbitrary(),
        false => Ok(choose(input, "words")?.as_str().unwrap().into()),
    }
}

/// Replaces, adds or removes a value somewhere within `json`.
fn edit(json: &mut Value, input: &mut Unstructured) -> Result<()> {
    let goes_deeper = input.ratio(5, 6)?;
    match json {
        Value::Object(fields) if goes_deeper && !fields.is_empty() => {
            let at = input.choose_index(fields.len())?;
            return edit(fields.values_mut().nth(at).unwrap(), input);
        }
        Value::Array(items) if goes_deeper && !items.is_empty() => {
            let at = input.choose_index(items.len())?;
            return edit(&mut items[at], input);
        }
        Value::Object(fields) if input.ratio(1, 4)? => drop(fields.remove(&word(input)?)),
        Value::Object(fields) => drop(fields.insert(word(input)?, value(input, MAX_DEPTH)?)),
        Value::Array(items) if input.ratio(1, 4)? => drop(items.pop()),
        Value::Array(items) => items.push(value(input, MAX_DEPTH)?),
        _ => *json = value(input, MAX_DEPTH)?,
    }
    Ok(())
}

fn value(input: &mut Unstructured, depth: usize) -> Result<Value> {
    let kinds = if depth == 0 { 2 } else { 4 };
    let length = 0..input.int_in_range(0..=3)?;
    Ok(match input.int_in_range(0..=kinds)? {
        0 => choose(input, "values")?.clone(),
        1 => word(input)?.into(),
        2 => json!(input.arbitrary::<i16>()?),
        3 => length
            .map(|_| value(input, depth - 1))
            .collect::<Result<_>>()?,
        _ => length
            .map(|_| Ok((word(input)?, value(input, depth - 1)?)))
            .collect::<Result<_>>()?,
    })
}
