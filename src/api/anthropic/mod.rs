//! Anthropic's Messages API, as Claude Code uses it. This file reads requests.

mod reply;

use serde_json::{Value, json};

use self::reply::MessageWriter;
use super::{
    call::{Action, Call},
    conversation::{
        Conversation, Thinking, append_block, arguments_text, content_text, read_format,
        result_text, tool_definition, unsupported_part,
    },
    error::ApiError,
    field::Field,
    options::Options,
    submission::Submission,
};
use crate::text::{
    chat::{self, Message},
    grammar::ToolChoice,
};

/// Begins a system block whose nonce changes on every request. Left in, it would defeat the prefix
/// cache from the first page on.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Adds a message's content to the conversation.
type ReadContent = fn(&Field, &mut Conversation) -> Result<(), ApiError>;

const ROLES: &[(&str, ReadContent)] =
    &[("user", read_user), ("assistant", read_assistant), ("system", read_system)];

pub fn messages(call: &Call) -> Result<Action, ApiError> {
    let body = &call.body;
    body.refuse(&["mcp_servers", "container"])?;
    body.get("n").integer(1..=1)?;
    let conversation = read_conversation(call)?;
    let mut options = Options::read(call, body)?;
    options.request.id.insert_str(0, "msg_");
    options.read_name(&body.get("rid"))?;
    // Claude Code asks for a large budget on every turn, and compacts only when the prompt is too long.
    options.fits_output = true;
    let model = body.get("model").text()?.unwrap_or(&call.service.settings.served_name);
    let writer = Box::new(MessageWriter::new(&options, model));
    let stream = body.get("stream").is_set()?;
    Ok(Action::Run(Submission { tasks: conversation.tasks(options)?, writer, stream }))
}

pub fn count_tokens(call: &Call) -> Result<Action, ApiError> {
    let tokens = read_conversation(call)?.encode()?;
    Action::json(json!({"input_tokens": tokens.len()}))
}

fn read_conversation<'a>(call: &Call<'a>) -> Result<Conversation<'a>, ApiError> {
    let body = &call.body;
    let messages = body.get("messages").required()?;
    let output = body.get("output_config");
    output.object()?;
    // In this dialect an effort sets how hard the model thinks, but does not turn thinking on.
    let effort = output.get("effort");
    // Anthropic's clients expect no reasoning unless it was asked for, whatever a template's default.
    let default = call.service.settings.thinking.enabled.unwrap_or(false);
    let mut thinking = Thinking::read(call, &effort, (!effort.is_absent()).then_some(default))?;
    thinking.enabled.get_or_insert(default);
    let mut conversation = Conversation::new(call, messages.clone(), thinking)?;
    if messages.items()?.len() > 0 {
        read_system(&body.get("system"), &mut conversation)?;
    }
    for message in messages.items()? {
        let read = message.get("role").required_word(ROLES)?;
        read(&message.get("content"), &mut conversation)?;
    }
    conversation.chat.continue_last = matches!(
        conversation.chat.messages.last(),
        Some(Message::Assistant(turn)) if turn.calls.is_empty()
    );
    read_tools(body, &mut conversation)?;
    let format = Some(output.get("format")).filter(|format| !format.is_absent());
    conversation.set_format(read_format(Some(&format.unwrap_or(body.get("output_format"))), body)?);
    Ok(conversation)
}

fn read_system(content: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    let mut system = String::new();
    for block in content.one_or_many(usize::MAX)? {
        let text = content_text(&block)?;
        // A proxy may have joined the blocks, so only the header's own line goes.
        let kept = match text.strip_prefix(BILLING_HEADER) {
            Some(header) => header.split_once('\n').map_or("", |(_, rest)| rest.trim_start()),
            None => &text,
        };
        append_block(&mut system, kept);
    }
    if !system.is_empty() {
        conversation.push(Message::System(system));
    }
    Ok(())
}

fn read_user(content: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    let mut text: Option<String> = None;
    for block in content.one_or_many(usize::MAX)? {
        if block.get("type").is("tool_result") {
            conversation.chat.messages.extend(text.take().map(Message::User));
            conversation.push(Message::ToolResult {
                call_id: block.get("tool_use_id").text()?.unwrap_or_default().into(),
                content: result_text(&block.get("content"))?,
            });
        } else {
            append_block(text.get_or_insert_default(), &content_text(&block)?);
        }
    }
    conversation.chat.messages.extend(text.map(Message::User));
    Ok(())
}

fn read_assistant(content: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    let turn = conversation.turn();
    for block in content.one_or_many(usize::MAX)? {
        match block.kind()?.as_deref() {
            None | Some("text") => append_block(&mut turn.content, &content_text(&block)?),
            Some("thinking") => {
                append_block(&mut turn.reasoning, &content_text(&block.get("thinking"))?)
            }
            // Redacted thinking comes from another provider, and cannot be read.
            Some("redacted_thinking") => {}
            Some("tool_use") => turn.calls.push(chat::Call {
                id: block.get("id").text()?.unwrap_or_default().into(),
                name: block.get("name").required_text()?.into(),
                arguments: arguments_text(&block.get("input")),
            }),
            Some(_) => return Err(unsupported_part(&block)),
        }
    }
    Ok(())
}

fn read_tools(body: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    for tool in body.get("tools").items()? {
        let kind = tool.get("type");
        if !kind.is_absent() && !kind.is("custom") {
            return Err(kind.invalid("is not supported: only tools with an `input_schema` are"));
        }
        let (name, description) =
            (tool.get("name").required_text()?, tool.get("description").text()?);
        let schema: &Value = tool.get("input_schema").value;
        conversation.add_tool(&tool, tool_definition(name, description, schema), None)?;
    }
    let choice = body.get("tool_choice");
    choice.object()?;
    let kinds = [
        ("auto", Some(&ToolChoice::Auto)),
        ("none", Some(&ToolChoice::None)),
        ("any", Some(&ToolChoice::Required)),
        ("tool", None),
    ];
    conversation.chat.choice = match choice.get("type").word(&kinds)? {
        None => ToolChoice::Auto,
        Some(Some(general)) => general.clone(),
        Some(None) => ToolChoice::Named(choice.get("name").required_text()?.into()),
    };
    conversation.parallel_calls = !choice.get("disable_parallel_tool_use").is_set()?;
    Ok(())
}
