//! OpenAI's Responses API, as Codex CLI uses it: the client resends the history, and nothing is
//! stored. This file reads requests.

mod reply;
mod tools;

use futures_util::stream;

use self::reply::{REASONING_PREFIX, ResponseWriter};
use super::{
    conversation::{Conversation, append_block, content_text, read_format, result_text},
    error::{ApiError, Kind},
    field::Field,
    job::{Job, Writer},
    openai::read_tool_choice,
    options::Options,
    reply::{Events, event_stream},
    routes::{Action, Call},
};
use crate::text::chat::Message;

pub fn create(call: &Call) -> Result<Action, ApiError> {
    let body = &call.body;
    body.refuse(&["previous_response_id", "conversation", "background", "prompt"])?;
    body.get("truncation").word(&[("disabled", ())])?;
    body.get("top_logprobs").integer(0..=0)?;
    body.get("n").integer(1..=1)?;
    let (input, reasoning, text) =
        (body.get("input").required()?, body.get("reasoning"), body.get("text"));
    reasoning.object()?;
    text.object()?;

    let mut conversation =
        Conversation::new(call.service, body, input.clone(), &reasoning.get("effort"))?;
    if let Some(instructions) = body.get("instructions").text()?.filter(|text| !text.is_empty()) {
        conversation.push(Message::System(instructions.into()));
    }
    for item in input.one_or_many(usize::MAX)? {
        read_item(&item, &mut conversation)?;
    }
    let tools = tools::read(&body.get("tools"), &mut conversation)?;
    conversation.choice = read_tool_choice(&body.get("tool_choice"))?;
    conversation.parallel_calls = body.get("parallel_tool_calls").flag()?.unwrap_or(true);
    conversation.set_format(read_format(Some(&text.get("format")), body)?);

    let mut options = Options::read(call, body)?;
    options.request.id.insert_str(0, "resp_");
    options.read_name(&body.get("rid"))?;
    options.fits_output = true;
    let mut writer = Box::new(ResponseWriter::new(call, &options.request.id, tools)?);
    let stream = body.get("stream").is_set()?;
    match conversation.tasks(options) {
        // Codex compacts its history on this event, and gives up on a 400.
        Err(error) if stream && matches!(error.kind, Kind::Overflow { .. }) => {
            let mut out = Events::default();
            writer.begin(&[], &mut out);
            writer.fail(&error, &mut out);
            Ok(Action::Reply(event_stream(stream::iter([out]))))
        }
        tasks => Ok(Action::Run(Job { tasks: tasks?, writer, stream })),
    }
}

pub fn stored(_: &Call) -> Result<Action, ApiError> {
    let message = "Responses are not stored. To cancel one, close its connection.";
    Err(ApiError::new(Kind::NotFound, message))
}

fn read_item(item: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    if !item.value.is_object() {
        conversation.push(Message::User(item.required_text()?.into()));
        return Ok(());
    }
    let kind = item.get("type");
    match kind.text()?.unwrap_or("message") {
        "message" => {
            let (role, text) = (item.get("role"), content_text(&item.get("content"))?);
            match role.required_text()? {
                "system" | "developer" => conversation.push(Message::System(text)),
                "user" => conversation.push(Message::User(text)),
                "assistant" => append_block(&mut conversation.turn().content, &text),
                _ => return Err(role.invalid("must be one of: user, assistant, system, developer")),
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
        _ => return Err(kind.invalid("is not supported")),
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
