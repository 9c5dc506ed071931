//! OpenAI's Responses API. A client may resend its history, as Codex CLI does, or name what the
//! `store` has kept of it. This file has the routes.

mod entry;
mod input;
mod reply;
mod store;
mod tools;

use futures_util::stream;
use percent_encoding::percent_decode_str;
use serde_json::json;

pub use self::store::Store;
use self::{
    input::Input,
    reply::{Memory, ResponseWriter},
    tools::Tools,
};
use super::{
    call::{Action, Call},
    conversation::{Conversation, Thinking, read_effort, read_format, read_tool_choice},
    error::{ApiError, Kind},
    field::Field,
    options::Options,
    reply::{Events, event_stream, spelled_json},
    submission::{Submission, Writer},
};
use crate::{request::MAX_TOP_LOGPROBS, text::chat::Message};

pub fn create(call: &Call) -> Result<Action, ApiError> {
    let body = &call.body;
    refuse_options(body)?;
    let input = Input::read(call)?;
    let (conversation, tools) = read_conversation(call, &input)?;
    let mut options = Options::read(call, body, &[])?;
    options.require_one_choice()?;
    options.request.id.insert_str(0, "resp_");
    options.read_name(&body.get("rid"))?;
    options.fits_output = true;
    let memory = body.get("store").flag()?.unwrap_or(true).then(|| Memory {
        store: call.service.responses.clone(),
        key: call.key_name().into(),
        input: input.entries,
    });
    let mut writer = Box::new(ResponseWriter::new(call, &options, tools, memory)?);
    let stream = options.stream;
    match conversation.tasks(&mut options) {
        // Codex compacts its history on this event, and gives up on a 400.
        Err(error) if stream && matches!(error.kind, Kind::Overflow { .. }) => {
            let mut out = Events::default();
            writer.begin(&[], &mut out);
            writer.fail(&error, &mut out);
            Ok(Action::Reply(event_stream(stream::iter([out]))))
        }
        tasks => Ok(Action::Run(Submission { tasks: tasks?, writer, stream })),
    }
}

fn refuse_options(body: &Field) -> Result<(), ApiError> {
    body.refuse(&["background"])?;
    let cache = body.get("prompt_cache_options");
    cache.object()?;
    cache.refuse(&["prewarm"])?;
    let (truncation, top_logprobs) = (body.get("truncation"), body.get("top_logprobs"));
    if truncation.word(&[("disabled", false), ("auto", true)])? == Some(true) {
        return Err(truncation.invalid("is not supported unless it is `disabled`"));
    }
    if top_logprobs.integer(0..=MAX_TOP_LOGPROBS)?.is_some_and(|top| top > 0) {
        return Err(top_logprobs.invalid("is not supported: Chat and Completions have logprobs"));
    }
    if body.get("reasoning").get("mode").is("pro") {
        return Err(ApiError::invalid(
            "reasoning.mode",
            "is not supported unless it is `standard`",
        ));
    }
    body.refuse_false(&["include_reasoning"])
}

pub fn count_tokens(call: &Call) -> Result<Action, ApiError> {
    let tokens = read_conversation(call, &Input::read(call)?)?.0.encode()?;
    Action::json(json!({"object": "response.input_tokens", "input_tokens": tokens.len()}))
}

/// Gives or deletes a stored response.
pub fn stored(call: &Call) -> Result<Action, ApiError> {
    let id = call.path.trim_start_matches("/v1/responses/").trim_end_matches('/');
    if call.method == "POST" || id.contains('/') {
        let message = "This is not supported: a response can only be retrieved or deleted. To \
                       cancel one, close its connection.";
        return Err(ApiError::new(Kind::NotFound, message));
    }
    if call.query("stream").is_some_and(|stream| stream.eq_ignore_ascii_case("true")) {
        return Err(ApiError::invalid("stream", "is not supported for a stored response"));
    }
    let (store, id) = (&call.service.responses, percent_decode_str(id).decode_utf8_lossy());
    let found = match call.method {
        "DELETE" => store.remove(call.key_name(), &id).then(|| {
            super::reply::json(&json!({"id": id, "object": "response.deleted", "deleted": true}))
        }),
        _ => store.object(call.key_name(), &id).map(spelled_json),
    };
    let message = "There is no such response. This server keeps only its recent ones, until it \
                   restarts, and none that was made with `store: false`.";
    found.map(Action::Reply).ok_or_else(|| ApiError::new(Kind::NotFound, message))
}

fn read_conversation<'a>(
    call: &Call<'a>,
    input: &Input,
) -> Result<(Conversation<'a>, Tools), ApiError> {
    let body = &call.body;
    body.refuse(&["conversation", "prompt", "response_format"])?;
    let (reasoning, text) = (body.get("reasoning"), body.get("text"));
    reasoning.object()?;
    text.object()?;

    let thinking = Thinking::read(call, &read_effort(body), None)?;
    let mut conversation = Conversation::new(call, body.get("input"), thinking)?;
    let mut tools = Tools::new();
    for tool in body.get("tools").items()? {
        tools::read(&tool, &mut conversation, &mut tools)?;
    }
    conversation.set_format(read_format(Some(&text.get("format")), body)?);
    if let Some(instructions) = body.get("instructions").text()?.filter(|text| !text.is_empty()) {
        conversation.push(Message::System(instructions.into()));
    }
    input.add_to(&mut conversation, &mut tools);
    conversation.set_choice(read_tool_choice(&body.get("tool_choice"), tools::called_name)?);
    conversation.parallel_calls = body.get("parallel_tool_calls").flag()?.unwrap_or(true);
    Ok((conversation, tools))
}
