//! Reads a Chat Completions request.

use super::{Envelope, chat_reply::ChatWriter};
use crate::{
    api::{
        call::{Action, Call},
        conversation::{
            Conversation, Thinking, arguments_text, content_text, read_format, read_tool_choice,
            result_text,
        },
        error::ApiError,
        field::Field,
        options::Options,
        submission::Submission,
    },
    text::chat::{self, Message, Turn},
};

#[derive(Clone, Copy)]
enum Role {
    System,
    User,
    Assistant,
    Tool,
    Reminder,
}

const ROLES: &[(&str, Role)] = &[
    ("system", Role::System),
    ("developer", Role::System),
    ("user", Role::User),
    ("assistant", Role::Assistant),
    ("tool", Role::Tool),
    ("function", Role::Tool),
    ("latest_reminder", Role::Reminder),
];

pub fn chat(call: &Call) -> Result<Action, ApiError> {
    let body = &call.body;
    body.refuse(&["audio", "functions", "function_call", "web_search_options", "input_ids"])?;
    if let Some(other) = body.get("modalities").items()?.find(|kind| !kind.is("text")) {
        return Err(other.invalid("is not supported: this model writes only text"));
    }
    let conversation = read_conversation(call)?;
    let mut options = Options::read(call, body)?;
    let logprobs = body.get("logprobs").is_set()?;
    options.read_top_logprobs(&body.get("top_logprobs"))?;
    let objects = ["chat.completion", "chat.completion.chunk"];
    let writer = ChatWriter {
        envelope: Envelope::read(call, &mut options, "chatcmpl-", objects)?,
        tokenizer: call.service.text.tokenizer.clone(),
        logprobs: logprobs || options.request.sampling.top_logprobs > 0,
        streams_reasoning: body.get("stream_reasoning").flag()?.unwrap_or(true),
        calls_begun: vec![0; options.n],
    };
    let separates_reasoning = body.get("separate_reasoning").flag()?.unwrap_or(true);
    let stream = body.get("stream").is_set()?;
    let mut tasks = conversation.tasks(options)?;
    tasks.iter_mut().for_each(|task| task.reading.shows_reasoning = !separates_reasoning);
    Ok(Action::Run(Submission { tasks, writer: Box::new(writer), stream }))
}

pub fn read_conversation<'a>(call: &Call<'a>) -> Result<Conversation<'a>, ApiError> {
    let body = &call.body;
    body.refuse(&["task"])?;
    let messages = body.get("messages").required()?;
    let reasoning = body.get("reasoning");
    reasoning.object()?;
    let effort = match body.get("reasoning_effort") {
        flat if flat.is_absent() => reasoning.get("effort"),
        flat => flat,
    };
    let thinking = Thinking::read(call, &effort, reasoning.get("enabled").flag()?)?;
    let mut conversation = Conversation::new(call, messages.clone(), thinking)?;
    let (mut tools, mut is_prefix) = (body.get("tools"), false);
    for message in messages.items()? {
        conversation.push(read_message(&message)?);
        // DeepSeek's encoder has the tools on a system message.
        if tools.is_absent() && !message.value["tools"].is_null() {
            tools = message.get("tools");
        }
        // DeepSeek's own API marks the message, where SGLang marks the request.
        is_prefix = message.get("prefix").is_set()?;
    }
    conversation.chat.continue_last = body.get("continue_final_message").is_set()? || is_prefix;
    for tool in tools.items()? {
        tool.get("type").word(&[("function", ())])?;
        let function = tool.get("function").required()?;
        conversation.add_tool(&function, function.present_fields()?.into(), None)?;
    }
    let name = |tool: &Field| tool.get("name").required_text().map(String::from);
    conversation.chat.choice = read_tool_choice(&body.get("tool_choice"), name)?;
    conversation.parallel_calls = body.get("parallel_tool_calls").flag()?.unwrap_or(true);
    conversation.set_format(read_format(Some(&body.get("response_format")), body)?);
    Ok(conversation)
}

fn read_message(message: &Field) -> Result<Message, ApiError> {
    message.object()?;
    let content = message.get("content");
    Ok(match message.get("role").required_word(ROLES)? {
        Role::System => Message::System(content_text(&content)?),
        Role::User => Message::User(content_text(&content)?),
        Role::Reminder => Message::Reminder(content_text(&content)?),
        Role::Tool => Message::ToolResult {
            call_id: message.get("tool_call_id").text()?.unwrap_or_default().into(),
            content: result_text(&content)?,
        },
        Role::Assistant => Message::Assistant(read_turn(message)?),
    })
}

fn read_turn(message: &Field) -> Result<Turn, ApiError> {
    let mut calls = Vec::new();
    for call in message.get("tool_calls").items()? {
        calls.push(read_call(call.get("id").text()?.unwrap_or_default(), &call.get("function"))?);
    }
    let older_call = message.get("function_call");
    if !older_call.is_absent() {
        calls.push(read_call("", &older_call)?);
    }
    Ok(Turn {
        reasoning: content_text(&message.first_of(&["reasoning_content", "reasoning"]))?,
        content: content_text(&message.first_of(&["content", "refusal"]))?,
        calls,
    })
}

fn read_call(id: &str, function: &Field) -> Result<chat::Call, ApiError> {
    Ok(chat::Call {
        id: id.into(),
        name: function.get("name").required_text()?.into(),
        arguments: arguments_text(&function.get("arguments")),
    })
}
