//! A request for a response, as a query.

use std::collections::HashMap;

use partita::Chat;
use serde_json::{Value, json};

use super::{
    input::History,
    reply::ResponseWriter,
    tools::{Callee, Toolbox},
};
use crate::server::{
    api::{
        Service, Translated,
        conversation::Conversation,
        fields::Fields,
        options::{self, MAX_ALTERNATIVES},
        schemas,
    },
    error::Result,
    generation::{Input, Options, Query, Tools},
};

const LOGPROBS: &str = "message.output_text.logprobs";

/// What makes the prompt.
struct Context {
    chat: Chat,
    tools: Tools,
    callees: HashMap<String, Callee>,
    history: History,
}

pub(in crate::server::api) fn read(service: &Service, fields: &mut Fields) -> Result<Translated> {
    let mut response = repeated_fields(fields);
    let Context {
        chat,
        tools,
        callees,
        history,
    } = take_context(service, fields)?;
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    let alternatives = fields
        .count("top_logprobs", 0..=MAX_ALTERNATIVES)?
        .unwrap_or(0);
    let wants_logprobs = alternatives > 0 || included.iter().any(|name| name == LOGPROBS);
    let options = Options {
        logprobs: wants_logprobs.then_some(alternatives),
        ..options::take(fields, &service.generator.model)?
    };
    response["temperature"] = shortest(options.sampling.temperature);
    response["top_p"] = shortest(options.sampling.top_p);
    let format = schemas::format("text.format", &fields.take_json("text")["format"])?;
    let history = fields.take("store")?.unwrap_or(true).then_some(history);
    Ok(Translated {
        query: Query {
            input: Input::Chat { chat, tools },
            options,
            format,
        },
        writer: Box::new(ResponseWriter::new(service, response, callees, history)?),
    })
}

pub(in crate::server::api) fn count_tokens(
    service: &Service,
    fields: &mut Fields,
) -> Result<Value> {
    let Context { chat, tools, .. } = take_context(service, fields)?;
    let tokens = service.generator.tokenize_chat(chat, &tools)?.len();
    Ok(json!({"object": "response.input_tokens", "input_tokens": tokens}))
}

fn take_context(service: &Service, fields: &mut Fields) -> Result<Context> {
    let (mut conversation, mut toolbox) = (Conversation::default(), Toolbox::default());
    // They are not part of the history: each request brings its own.
    let instructions = fields.take::<String>("instructions")?;
    if let Some(instructions) = instructions.filter(|text| !text.is_empty()) {
        conversation.begin_turn("system", instructions);
    }
    fields.each("tools", |tool| toolbox.add(&tool))?;
    let history = History::take(fields, &service.responses)?;
    history.read(&mut conversation, &mut toolbox)?;
    let mut chat = conversation.into_chat();
    options::take_template_variables(fields, &mut chat)?;
    Ok(Context {
        chat,
        tools: schemas::take_choice(fields, toolbox.functions)?,
        callees: toolbox.callees,
        history,
    })
}

/// The fields of the request that its response repeats, or their defaults.
fn repeated_fields(fields: &Fields) -> Value {
    let mut response = json!({
        "background": false,
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "previous_response_id": null,
        "reasoning": null,
        "store": true,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_logprobs": 0,
    });
    for (name, value) in response.as_object_mut().into_iter().flatten() {
        if let Some(sent) = fields.peek(name) {
            value.clone_from(sent);
        }
    }
    // Nothing is ever cut, whatever was asked: a prompt that is too long is refused.
    response["truncation"] = "disabled".into();
    response
}

/// 0.7 as it was sent, and not as 0.699999988.
fn shortest(number: f32) -> Value {
    number.to_string().parse::<f64>().ok().into()
}
