//! OpenAI's Responses API, as Codex CLI uses it: the client resends the history, and nothing is
//! stored. This file reads requests.

mod reply;
mod tools;

use futures_util::stream;
use serde_json::json;

use self::{
    reply::{REASONING_PREFIX, ResponseWriter},
    tools::Tools,
};
use super::{
    call::{Action, Call},
    conversation::{
        Conversation, Thinking, append_block, content_text, read_format, read_tool_choice,
        result_text,
    },
    error::{ApiError, Kind},
    field::Field,
    options::Options,
    reply::{Events, event_stream},
    submission::{Submission, Writer},
};
use crate::text::chat::Message;

#[derive(Clone, Copy)]
enum Role {
    System,
    User,
    Assistant,
}

const ROLES: &[(&str, Role)] = &[
    ("user", Role::User),
    ("assistant", Role::Assistant),
    ("system", Role::System),
    ("developer", Role::System),
];

pub fn create(call: &Call) -> Result<Action, ApiError> {
    let body = &call.body;
    body.refuse(&["background"])?;
    body.get("truncation").word(&[("disabled", ())])?;
    body.get("top_logprobs").integer(0..=0)?;
    body.get("n").integer(1..=1)?;
    let (conversation, tools) = read_conversation(call)?;
    let mut options = Options::read(call, body)?;
    options.request.id.insert_str(0, "resp_");
    options.read_name(&body.get("rid"))?;
    options.fits_output = true;
    let mut writer = Box::new(ResponseWriter::new(call, &options, tools)?);
    let stream = body.get("stream").is_set()?;
    match conversation.tasks(options) {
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

pub fn count_tokens(call: &Call) -> Result<Action, ApiError> {
    let tokens = read_conversation(call)?.0.encode()?;
    Action::json(json!({"object": "response.input_tokens", "input_tokens": tokens.len()}))
}

pub fn stored(_: &Call) -> Result<Action, ApiError> {
    let message = "Responses are not stored. To cancel one, close its connection.";
    Err(ApiError::new(Kind::NotFound, message))
}

fn read_conversation<'a>(call: &Call<'a>) -> Result<(Conversation<'a>, Tools), ApiError> {
    let body = &call.body;
    body.refuse(&["previous_response_id", "conversation", "prompt"])?;
    let (input, reasoning, text) =
        (body.get("input").required()?, body.get("reasoning"), body.get("text"));
    reasoning.object()?;
    text.object()?;

    let thinking = Thinking::read(call, &reasoning.get("effort"), None)?;
    let mut conversation = Conversation::new(call, input.clone(), thinking)?;
    let mut tools = tools::read(&body.get("tools"), &mut conversation)?;
    if let Some(instructions) = body.get("instructions").text()?.filter(|text| !text.is_empty()) {
        conversation.push(Message::System(instructions.into()));
    }
    for item in input.one_or_many(usize::MAX)? {
        if item.get("type").is("additional_tools") {
            tools.extend(tools::read(&item.get("tools"), &mut conversation)?);
        } else {
            read_item(&item, &mut conversation)?;
        }
    }
    conversation.chat.choice = read_tool_choice(&body.get("tool_choice"), tools::called_name)?;
    conversation.parallel_calls = body.get("parallel_tool_calls").flag()?.unwrap_or(true);
    conversation.set_format(read_format(Some(&text.get("format")), body)?);
    Ok((conversation, tools))
}

fn read_item(item: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    if !item.value.is_object() {
        conversation.push(Message::User(item.required_text()?.into()));
        return Ok(());
    }
    match item.kind()?.as_deref().unwrap_or("message") {
        "message" => {
            let text = content_text(&item.get("content"))?;
            match item.get("role").required_word(ROLES)? {
                Role::System => conversation.push(Message::System(text)),
                Role::User => conversation.push(Message::User(text)),
                Role::Assistant => append_block(&mut conversation.turn().content, &text),
            }
        }
        "reasoning" => append_block(&mut conversation.turn().reasoning, &read_reasoning(item)?),
        "function_call" | "custom_tool_call" => {
            conversation.turn().calls.push(tools::read_call(item)?)
        }
        "function_call_output" | "custom_tool_call_output" => {
            conversation.push(Message::ToolResult {
                call_id: item.get("call_id").text()?.unwrap_or_default().into(),
                content: result_text(&item.get("output"))?,
            })
        }
        // Left by a hosted tool in a conversation that began elsewhere. It has no result to render.
        "web_search_call" => {}
        "current_time_reminder" => {
            conversation.push(Message::Reminder(item.get("current_time").required_text()?.into()))
        }
        "item_reference" => {
            let complaint = "is not supported: nothing is stored, so send the item itself";
            return Err(item.get("type").invalid(complaint));
        }
        _ => return Err(item.get("type").invalid("is not supported")),
    }
    Ok(())
}

/// Clients differ in which of a reasoning item's three fields they send back.
fn read_reasoning(item: &Field) -> Result<String, ApiError> {
    let content = content_text(&item.get("content"))?;
    let opaque = item.get("encrypted_content").text()?;
    match opaque.and_then(|text| text.strip_prefix(REASONING_PREFIX)) {
        _ if !content.is_empty() => Ok(content),
        Some(text) => Ok(text.into()),
        None => content_text(&item.get("summary")),
    }
}
