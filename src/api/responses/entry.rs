//! What the model makes of one item of a Responses conversation, which is also what is stored of it.

use std::sync::Arc;

use serde_json::Value;

use super::{reply::REASONING_PREFIX, tools::flat_name};
use crate::{
    api::conversation::{
        content::{self, first_of, kind, plain},
        history,
    },
    text::chat::{Call, Message, Turn},
};

/// The fields that a client may or may not send back with an item.
const BOOKKEEPING: &[&str] = &["id", "call_id", "status", "caller"];

/// What an entry and its places in the store take beside its text.
const OVERHEAD_BYTES: usize = 512;

pub struct Entry {
    pub content: Content,
    pub hash: blake3::Hash,
    pub bytes: usize,
}

#[derive(Clone)]
pub enum Content {
    Message(Message),
    /// An item that changes the tools or the settings from here on, as JSON.
    Update(String),
}

impl Entry {
    pub fn new(content: Content) -> Arc<Self> {
        let texts: Vec<&str> = match &content {
            Content::Update(item) => vec!["update", item],
            Content::Message(Message::System(text)) => vec!["system", text],
            Content::Message(Message::User(text)) => vec!["user", text],
            Content::Message(Message::Reminder(text)) => vec!["reminder", text],
            Content::Message(Message::ToolResult { call_id, content }) => {
                vec!["result", call_id, content]
            }
            Content::Message(Message::Assistant(Turn { reasoning, content, calls })) => {
                let calls = calls.iter().flat_map(|call| [&*call.id, &call.name, &call.arguments]);
                ["assistant", reasoning, content].into_iter().chain(calls).collect()
            }
        };
        let mut hasher = blake3::Hasher::new();
        for text in &texts {
            hasher.update(&text.len().to_le_bytes()).update(text.as_bytes());
        }
        let bytes = texts.iter().map(|text| size_of::<String>() + text.len()).sum::<usize>();
        // A text that grew has up to as much room again, and its copy has none.
        let content = content.clone();
        Arc::new(Self { hash: hasher.finalize(), bytes: bytes + OVERHEAD_BYTES, content })
    }

    pub fn message(message: Message) -> Arc<Self> {
        Self::new(Content::Message(message))
    }
}

/// What is shown of an item of any type but `message`, if anything.
pub fn shown(item: &Value) -> Option<Message> {
    let said = |content| Message::Assistant(Turn { content, ..Turn::default() });
    let called = |call| Message::Assistant(Turn { calls: vec![call], ..Turn::default() });
    let (kind, has_call_id) = (kind(item), !item["call_id"].is_null());
    let fields = || Value::from(content::readable_fields(item, &[BOOKKEEPING, &["type"]].concat()));
    Some(match kind.as_str() {
        "reasoning" => Message::Assistant(Turn { reasoning: reasoning(item), ..Turn::default() }),
        "function_call" | "custom_tool_call" => {
            let call = history::call(item)?;
            called(Call { name: flat_name(item["namespace"].as_str(), &call.name), ..call })
        }
        "function_call_output" | "custom_tool_call_output" => {
            history::result(item, &item["output"])
        }
        "current_time_reminder" => Message::Reminder(plain(&item["current_time"])),
        "additional_tools" | "configuration_update" | "compaction_trigger" => return None,
        // The calls of built-in tools, such as a shell, and their results.
        _ if has_call_id && let Some(tool) = kind.strip_suffix("_call") => {
            let id = plain(&item["call_id"]);
            called(Call { id, name: tool.into(), arguments: fields().to_string() })
        }
        _ if kind.ends_with("_output") => match first_of(item, &["output", "result"]) {
            Value::Null => history::result(item, &fields()),
            output => history::result(item, output),
        },
        // A hosted tool's item holds its result too.
        _ if kind.ends_with("_call") || item["role"] == "assistant" => said(text_or_note(item)),
        _ => Message::User(text_or_note(item)),
    })
}

fn text_or_note(item: &Value) -> String {
    match first_of(item, &["content", "text"]) {
        Value::Null if !content::is_media(item) || kind(item).ends_with("_call") => {
            content::note(item, BOOKKEEPING)
        }
        Value::Null => content::LEFT_OUT.into(),
        parts => content::text(parts),
    }
}

/// Clients differ in which of a reasoning item's three fields they send back.
pub fn reasoning(item: &Value) -> String {
    let text = content::text(&item["content"]);
    match item["encrypted_content"].as_str().and_then(|text| text.strip_prefix(REASONING_PREFIX)) {
        _ if !text.is_empty() => text,
        Some(text) => text.into(),
        None => content::text(&item["summary"]),
    }
}

/// What is shown of an item of Weir's own output.
pub fn of_output(item: &Value) -> Option<Arc<Entry>> {
    let is_message = kind(item) == "message";
    let said = || Message::Assistant(history::turn(&item["content"]));
    is_message.then(said).or_else(|| shown(item)).map(Entry::message)
}
