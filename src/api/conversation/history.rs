//! Reads the messages of a history. Proxies mix the dialects' parts, so all three read them here.
//!
//! Only the newest message can be refused, since only that one can still be taken back.

use serde_json::{Value, json};

use super::{
    Conversation,
    content::{self, append_block, first_of, kind, parts, plain},
};
use crate::{
    api::{error::ApiError, field::Field},
    text::chat::{Call, Message, Turn},
};

/// What other APIs call the assistant.
const ASSISTANTS: [&str; 4] = ["model", "ai", "bot", "chatbot"];

/// Each item, with whether it is the last.
pub fn with_last<T>(items: impl ExactSizeIterator<Item = T>) -> impl Iterator<Item = (T, bool)> {
    let count = items.len();
    items.enumerate().map(move |(index, item)| (item, index + 1 == count))
}

/// The meaning of a message's role among `roles`. An earlier message in an unknown role is the user's.
pub fn role<T: Copy>(message: &Field, is_last: bool, roles: &[(&str, T)]) -> Result<T, ApiError> {
    let role = message.get("role");
    let stand_in = if ASSISTANTS.iter().any(|name| role.is(name)) { "assistant" } else { "user" };
    role.required_word(roles).or_else(|error| {
        let meaning = roles.iter().find(|(name, _)| *name == stand_in && !is_last);
        meaning.map(|(_, meaning)| *meaning).ok_or(error)
    })
}

/// A message's content, which is the message itself if that is not an object.
pub fn content_of<'a>(message: &Field<'a>) -> Field<'a> {
    if message.value.is_object() {
        message.first_of(&["content", "parts"])
    } else {
        message.clone()
    }
}

/// What the user said, around any results of tools among it.
pub fn user(content: &Value) -> Vec<Message> {
    let mut messages = Vec::new();
    for part in parts(content) {
        match (kind(part).as_str(), messages.last_mut()) {
            ("tool_result", _) => messages.push(result(part, &part["content"])),
            (_, Some(Message::User(text))) => append_block(text, &content::text(part)),
            _ => messages.push(Message::User(content::text(part))),
        }
    }
    if messages.is_empty() {
        messages.push(Message::User(String::new()));
    }
    messages
}

/// What the assistant thought, said and called.
pub fn turn(content: &Value) -> Turn {
    let mut turn = Turn::default();
    for part in parts(content) {
        match kind(part).as_str() {
            "thinking" | "reasoning" | "reasoning_text" => {
                let thought = first_of(part, &["thinking", "reasoning", "text", "summary"]);
                append_block(&mut turn.reasoning, &content::text(thought));
            }
            // Another provider wrote it, and it cannot be read.
            "redacted_thinking" => {}
            "tool_use" => turn.calls.extend(call(part)),
            _ => append_block(&mut turn.content, &content::text(part)),
        }
    }
    turn
}

/// A past call in any dialect's form, unless it is only a proxy's placeholder.
pub fn call(item: &Value) -> Option<Call> {
    let inner = Some(first_of(item, &["function", "custom"])).filter(|inner| inner.is_object());
    let inner = inner.unwrap_or(item);
    let arguments = match &inner["input"] {
        // A custom tool's free text is its one parameter.
        input if kind(item).starts_with("custom") => json!({"input": plain(input)}).to_string(),
        _ => plain(first_of(inner, &["arguments", "input"])),
    };
    let name = plain(&inner["name"]);
    (!name.is_empty() || !arguments.is_empty()).then(|| Call {
        id: plain(first_of(item, &["call_id", "id"])),
        name: if name.is_empty() { "unnamed".into() } else { name },
        arguments,
    })
}

/// The result that `item` names a call for.
pub fn result(item: &Value, output: &Value) -> Message {
    let is_data = output.is_object() && kind(output).is_empty();
    Message::ToolResult {
        call_id: plain(first_of(item, &["tool_call_id", "tool_use_id", "call_id"])),
        content: if is_data { output.to_string() } else { content::text(output) },
    }
}

impl Turn {
    /// Adds what the assistant went on to say.
    pub(in crate::api) fn extend(&mut self, more: Self) {
        append_block(&mut self.reasoning, &more.reasoning);
        append_block(&mut self.content, &more.content);
        self.calls.extend(more.calls);
    }
}

impl Conversation<'_> {
    pub fn push(&mut self, message: Message) {
        self.chat.messages.push(message);
    }

    /// As [`Conversation::push`], for a dialect that may send one turn as several messages.
    pub fn join(&mut self, message: Message) {
        match (self.chat.messages.last_mut(), message) {
            (Some(Message::Assistant(turn)), Message::Assistant(more)) => turn.extend(more),
            (_, message) => self.push(message),
        }
    }

    pub fn add_user(&mut self, content: &Field) {
        self.chat.messages.extend(user(content.value));
        self.watch_media(content);
    }

    /// Notes any media in `content`, which is that of the user's message that was just added.
    pub fn watch_media(&mut self, content: &Field) {
        let parts = content.one_or_many(usize::MAX).unwrap_or_default();
        let media = parts.into_iter().find(|part| content::is_media(part.value));
        self.media = media.map(|part| (self.chat.messages.len(), part.get("type").path));
    }

    /// Refuses media in the newest user message, so that nobody takes the answer to be about it.
    /// Media after a tool's result is the tool's, which clients move there, and cannot be taken back.
    pub(super) fn check_media(&self) -> Result<(), ApiError> {
        let Some((end, path)) = &self.media else { return Ok(()) };
        let (before, mut after) = self.chat.messages.split_at(*end);
        if let ([rest @ .., Message::Assistant(_)], true) = (after, self.chat.continue_last) {
            after = rest;
        }
        let is_newest =
            after.iter().all(|m| matches!(m, Message::System(_) | Message::Reminder(_)));
        let mut since_turn =
            before.iter().rev().take_while(|m| !matches!(m, Message::Assistant(_)));
        if is_newest && !since_turn.any(|message| matches!(message, Message::ToolResult { .. })) {
            return Err(ApiError::invalid(path, "must be `text`: this model reads nothing else"));
        }
        Ok(())
    }
}
