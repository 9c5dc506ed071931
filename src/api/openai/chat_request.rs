//! Reads a Chat Completions request.

use super::{Envelope, chat_reply::ChatWriter};
use crate::{
    api::{
        conversation::{Conversation, arguments_text, content_text, read_format, result_text},
        error::ApiError,
        field::Field,
        job::Job,
        options::Options,
        routes::{Action, Call},
    },
    text::{
        chat::{self, Message, Turn},
        grammar::ToolChoice,
    },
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
    if let Some(other) = body.get("modalities").items()?.find(|kind| kind.value != "text") {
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
    };
    let separates_reasoning = body.get("separate_reasoning").flag()?.unwrap_or(true);
    let stream = body.get("stream").is_set()?;
    let mut tasks = conversation.tasks(options)?;
    tasks.iter_mut().for_each(|task| task.reading.in_reasoning &= separates_reasoning);
    Ok(Action::Run(Job { tasks, writer: Box::new(writer), stream }))
}

pub fn read_conversation<'a>(call: &Call<'a>) -> Result<Conversation<'a>, ApiError> {
    let body = &call.body;
    let messages = body.get("messages").required()?;
    let reasoning = body.get("reasoning");
    reasoning.object()?;
    let effort = match body.get("reasoning_effort") {
        flat if flat.is_absent() => reasoning.get("effort"),
        flat => flat,
    };
    let mut conversation = Conversation::new(call.service, body, messages.clone(), &effort)?;
    let mut is_prefix = false;
    for message in messages.items()? {
        conversation.push(read_message(&message)?);
        // DeepSeek's own API marks the message, where SGLang marks the request.
        is_prefix = message.get("prefix").is_set()?;
    }
    conversation.chat.continue_last = body.get("continue_final_message").is_set()? || is_prefix;
    for tool in body.get("tools").items()? {
        tool.get("type").word(&[("function", ())])?;
        let function = tool.get("function").required()?;
        conversation.add_tool(&function, function.value.clone())?;
    }
    conversation.choice = read_tool_choice(&body.get("tool_choice"))?;
    conversation.parallel_calls = body.get("parallel_tool_calls").flag()?.unwrap_or(true);
    conversation.set_format(read_format(Some(&body.get("response_format")), body)?);
    Ok(conversation)
}

fn read_message(message: &Field) -> Result<Message, ApiError> {
    message.object()?;
    let content = message.get("content");
    let role = message.get("role");
    Ok(match role.word(ROLES)?.ok_or_else(|| role.invalid("is required"))? {
        Role::System => Message::System(content_text(&content)?),
        Role::User => Message::User(content_text(&content)?),
        Role::Reminder => Message::Reminder(content_text(&content)?),
        Role::Tool => Message::ToolResult {
            call_id: message.get("tool_call_id").text()?.unwrap_or_default().into(),
            content: result_text(&content)?,
        },
        Role::Assistant => Message::Assistant(Turn {
            reasoning: content_text(&message.first_of(&["reasoning_content", "reasoning"]))?,
            content: content_text(&content)?,
            calls: message.get("tool_calls").items()?.map(read_call).collect::<Result<_, _>>()?,
        }),
    })
}

fn read_call(call: Field) -> Result<chat::Call, ApiError> {
    let function = call.get("function");
    Ok(chat::Call {
        id: call.get("id").text()?.unwrap_or_default().into(),
        name: function.get("name").required_text()?.into(),
        arguments: arguments_text(&function.get("arguments")),
    })
}

/// Reads `tool_choice` as Chat spells it, or as Responses does with one level less.
pub fn read_tool_choice(choice: &Field) -> Result<ToolChoice, ApiError> {
    if !choice.value.is_object() {
        let words = [
            ("auto", &ToolChoice::Auto),
            ("none", &ToolChoice::None),
            ("required", &ToolChoice::Required),
        ];
        return Ok(choice.word(&words)?.cloned().unwrap_or_default());
    }
    let name = |tool: Field| Ok(inner(&tool, "function").get("name").required_text()?.to_owned());
    let kinds = [("function", false), ("custom", false), ("allowed_tools", true)];
    if choice.get("type").word(&kinds)? != Some(true) {
        return Ok(ToolChoice::Among { names: vec![name(choice.clone())?], required: true });
    }
    let allowed = inner(choice, "allowed_tools");
    Ok(ToolChoice::Among {
        names: allowed.get("tools").items()?.map(name).collect::<Result<_, ApiError>>()?,
        required: allowed.get("mode").word(&[("auto", false), ("required", true)])? == Some(true),
    })
}

fn inner<'a>(outer: &Field<'a>, name: &str) -> Field<'a> {
    Some(outer.get(name)).filter(|inner| !inner.is_absent()).unwrap_or_else(|| outer.clone())
}
