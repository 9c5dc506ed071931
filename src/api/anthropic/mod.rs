//! Anthropic's Messages API, as Claude Code uses it. This file reads requests.

mod reply;

use serde_json::{Value, json};

use self::reply::MessageWriter;
use super::{
    call::{Action, Call},
    conversation::{
        Conversation, Thinking,
        content::{self, append_block},
        history, read_strict_format, tool_definition,
    },
    error::ApiError,
    field::Field,
    options::Options,
    submission::Submission,
};
use crate::text::{chat::Message, grammar::ToolChoice};

/// Begins a system block whose nonce changes on every request. Left in, it would defeat the prefix
/// cache from the first page on.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Adds a message's content to the conversation.
type ReadContent = fn(&Field, &mut Conversation);

const ROLES: &[(&str, ReadContent)] = &[
    ("user", |parts, conversation| conversation.add_user(parts)),
    ("assistant", |parts, conversation| {
        conversation.join(Message::Assistant(history::turn(parts.value)))
    }),
    ("system", read_system),
];

pub fn messages(call: &Call) -> Result<Action, ApiError> {
    let body = &call.body;
    body.refuse(&["mcp_servers", "container", "compaction", "thread", "response_format"])?;
    body.refuse_false(&["include_reasoning"])?;
    if content::kind(&body.value["resumption"]) != "disabled" {
        body.refuse(&["resumption"])?;
    }
    let conversation = read_conversation(call)?;
    let mut options = Options::read(call, body, &[])?;
    options.require_one_choice()?;
    options.request.id.insert_str(0, "msg_");
    options.read_name(&body.get("rid"))?;
    // Claude Code asks for a large budget on every turn, and compacts only when the prompt is too long.
    options.fits_output = true;
    let model = body.get("model").text()?.unwrap_or(&call.service.settings.served_name);
    let writer =
        Box::new(MessageWriter::new(&options, model, call.service.settings.max_new_tokens));
    let tasks = conversation.tasks(&mut options)?;
    Ok(Action::Run(Submission { tasks, writer, stream: options.stream }))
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
    let system = body.get("system");
    if !system.value.is_array() && !system.value.is_object() {
        system.text()?;
    }
    if messages.items()?.len() > 0 {
        read_system(&system, &mut conversation);
    }
    for (message, is_last) in history::with_last(messages.items()?) {
        let read = history::role(&message, is_last, ROLES)?;
        read(&history::content_of(&message), &mut conversation);
    }
    conversation.chat.continue_last = matches!(
        conversation.chat.messages.last(),
        Some(Message::Assistant(turn)) if turn.calls.is_empty()
    );
    read_tools(body, &mut conversation)?;
    let format = Some(output.get("format")).filter(|format| !format.is_absent());
    conversation
        .set_format(read_strict_format(&format.unwrap_or(body.get("output_format")), body)?);
    Ok(conversation)
}

fn read_system(parts: &Field, conversation: &mut Conversation) {
    let mut system = String::new();
    for block in content::parts(parts.value) {
        let text = content::text(block);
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
}

fn read_tool(tool: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    let kind = tool.get("type");
    if !kind.is_absent() && !kind.is("custom") {
        return Err(kind.invalid("is not supported: only tools with an `input_schema` are"));
    }
    let (name, description) = (tool.get("name").required_text()?, tool.get("description").text()?);
    let schema: &Value = tool.get("input_schema").value;
    conversation.add_tool(tool, tool_definition(name, description, schema), None)
}

/// Follows a block that offers or withdraws a tool in the middle of the conversation.
fn change_tools(block: &Value, conversation: &mut Conversation) {
    let (tool, name) = (&block["tool"], block["tool"]["name"].as_str());
    match (content::kind(block).as_str(), name) {
        ("tool_addition", Some(name)) => conversation.restore_tool(name),
        ("tool_addition", None) => conversation
            .offer_tools(|conversation| read_tool(&Field::root(&tool["definition"]), conversation)),
        ("tool_removal", Some(name)) => conversation.withdraw_tool(name),
        ("compaction", _) => content::parts(&block["tool_changes"])
            .iter()
            .for_each(|c| change_tools(c, conversation)),
        _ => {}
    }
}

fn read_tools(body: &Field, conversation: &mut Conversation) -> Result<(), ApiError> {
    for tool in body.get("tools").items()? {
        read_tool(&tool, conversation)?;
    }
    for message in content::parts(&body.value["messages"]) {
        content::parts(&message["content"]).iter().for_each(|b| change_tools(b, conversation));
    }
    let choice = body.get("tool_choice");
    choice.object()?;
    let kinds = [
        ("auto", Some(&ToolChoice::Auto)),
        ("none", Some(&ToolChoice::None)),
        ("any", Some(&ToolChoice::Required)),
        ("tool", None),
    ];
    conversation.set_choice(match choice.get("type").word(&kinds)? {
        None => ToolChoice::Auto,
        Some(Some(general)) => general.clone(),
        Some(None) => ToolChoice::Named(choice.get("name").required_text()?.into()),
    });
    conversation.parallel_calls = !choice.get("disable_parallel_tool_use").is_set()?;
    Ok(())
}
