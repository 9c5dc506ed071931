//! Formats a Responses reply. Each part of the output is one item.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    entry::{self, Entry},
    store::{Record, Store},
    tools::{Tools, custom_input},
};
use crate::{
    api::{
        call::Call,
        choice::{Choice, Finish, News},
        error::{ApiError, Kind},
        lazy::Json,
        options::Options,
        reply::{Events, unix_time},
        submission::Writer,
    },
    text::output::{Delta, PartKind},
};

/// Begins `encrypted_content`, which holds the reasoning as plain text for clients that send back
/// nothing else.
pub const REASONING_PREFIX: &str = "weir-1:";

pub struct ResponseWriter {
    /// The fields of the response object that never change.
    base: Value,
    tools: Tools,
    includes_reasoning: bool,
    next_event: u64,
    /// Until the response has been stored. A request with `store: false` has none.
    memory: Option<Memory>,
    /// The items that a stream has begun, each with its text so far.
    sent: Option<Vec<(Item, Value, String)>>,
}

/// Where a response is to be stored, and the conversation that it continues.
pub struct Memory {
    pub store: Arc<Store>,
    pub key: String,
    pub input: Vec<Arc<Entry>>,
}

/// The kinds of item, which differ mostly in the names of their events.
#[derive(Clone, Copy, PartialEq)]
enum Item {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl Item {
    /// The prefix of its id, the stem of its events' names, and the field for its whole text.
    fn names(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Reasoning => ("rs", "reasoning_text", "text"),
            Self::Message => ("msg", "output_text", "text"),
            Self::Function => ("fc", "function_call_arguments", "arguments"),
            Self::Custom => ("ctc", "custom_tool_call_input", "input"),
        }
    }

    /// The one content part of an item that has any.
    fn content(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
            ),
            Self::Function | Self::Custom => None,
        }
    }

    fn fill(self, item: &mut Value, text: &str, status: &str) {
        match self.content(text) {
            Some(content) => item["content"] = json!([content]),
            None => item[self.names().2] = text.into(),
        }
        item["status"] = status.into();
    }
}

/// A client that leaves a stream has the ids of its items, and may name them in its next turn.
impl Drop for ResponseWriter {
    fn drop(&mut self) {
        let mut response = self.base.take();
        response["status"] = "cancelled".into();
        self.store_unfinished(response);
    }
}

impl Writer for ResponseWriter {
    fn can_report_abort(&self) -> bool {
        false
    }

    fn whole(&mut self, choices: &[Choice]) -> Json {
        self.finish(&choices[0]).into()
    }

    fn begin(&mut self, choices: &[Choice], out: &mut Events) {
        self.sent = (self.memory.is_some() && !choices.is_empty()).then(Vec::new);
        for kind in ["created", "in_progress"] {
            self.emit(kind, json!({"response": self.base}), out);
        }
    }

    fn advance(&mut self, _: usize, choice: &Choice, news: News, out: &mut Events) {
        for delta in &news.deltas {
            if delta.opens {
                if let Some(previous) = delta.part.checked_sub(1) {
                    self.close_item(choice, previous, out);
                }
                self.open_item(choice, delta.part, out);
            }
            self.extend_item(choice, delta, out);
        }
    }

    /// Codex times out between parsed events, so an SSE comment would not keep it alive.
    fn keep_alive(&mut self, out: &mut Events) {
        out.typed(json!({"type": "ping"}));
    }

    fn end(&mut self, choices: &[Choice], out: &mut Events) {
        let choice = &choices[0];
        if let Some(last) = choice.parts().len().checked_sub(1) {
            self.close_item(choice, last, out);
        }
        let response = self.finish(choice);
        self.emit(status(choice), json!({"response": response}), out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        let mut response = self.base.clone();
        response["status"] = "failed".into();
        response["error"] = error.object();
        // A response's codes are a closed list, apart from the one on which Codex compacts.
        match error.kind {
            Kind::Overflow { .. } => {}
            Kind::Invalid => response["error"]["code"] = "invalid_prompt".into(),
            _ => response["error"]["code"] = "server_error".into(),
        }
        self.store_unfinished(response.clone());
        self.emit("failed", json!({"response": response}), out);
    }
}

impl ResponseWriter {
    pub fn new(
        call: &Call,
        options: &Options,
        tools: Tools,
        memory: Option<Memory>,
    ) -> Result<Self, ApiError> {
        let mut base = json!({
            "id": options.request.id,
            "object": "response",
            "created_at": unix_time(),
            "model": call.service.settings.served_name,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "store": memory.is_some(),
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": true,
            "instructions": null,
            "metadata": {},
            "previous_response_id": null,
            "truncation": "disabled",
            "temperature": options.request.sampling.temperature,
            "top_p": options.request.sampling.top_p,
            "max_output_tokens": options.max_tokens,
            "text": {"format": {"type": "text"}},
        });
        let echoed = ["tools", "tool_choice", "parallel_tool_calls", "instructions", "metadata"];
        let sampling = ["temperature", "top_p", "reasoning", "text"];
        for name in echoed.into_iter().chain(sampling).chain(["previous_response_id"]) {
            if !call.body.value[name].is_null() {
                base[name] = call.body.value[name].clone();
            }
        }
        let mut includes_reasoning = false;
        for extra in call.body.get("include").items()? {
            if extra.is("message.output_text.logprobs") {
                return Err(extra.invalid("is not supported: Chat and Completions have logprobs"));
            }
            includes_reasoning |= extra.is("reasoning.encrypted_content");
        }
        Ok(Self { base, tools, includes_reasoning, next_event: 0, memory, sent: None })
    }

    /// The whole response. It is stored before the client can know that it has ended.
    fn finish(&mut self, choice: &Choice) -> Value {
        let mut response = self.base.clone();
        response["status"] = status(choice).into();
        if choice.finish == Some(Finish::Length) {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            response["completed_at"] = unix_time().into();
        }
        response["output"] =
            (0..choice.parts().len()).map(|part| self.item(choice, part, true)).collect();
        response["usage"] = json!({
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.cached_tokens(), "cache_write_tokens": 0},
            "output_tokens": choice.tokens.len(),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens()},
            "total_tokens": choice.prompt_tokens + choice.tokens.len(),
        });
        self.store(&response);
        response
    }

    /// Stores what a stream has sent, as the output of `response`.
    fn store_unfinished(&mut self, mut response: Value) {
        let Some(sent) = self.sent.take().filter(|_| self.memory.is_some()) else { return };
        let fill = |(kind, mut item, text): (Item, Value, String)| {
            kind.fill(&mut item, &text, "incomplete");
            item
        };
        response["output"] = sent.into_iter().map(fill).collect();
        self.store(&response);
    }

    fn store(&mut self, response: &Value) {
        let Some(Memory { store, key, input }) = self.memory.take() else { return };
        let id = |object: &Value| object["id"].as_str().unwrap_or_default().to_owned();
        let items = response["output"].as_array().into_iter().flatten();
        let output = items.filter_map(|item| Some((id(item), entry::of_output(item)?))).collect();
        let object = response.to_string().into_boxed_str().into_boxed_bytes().into();
        store.insert(&key, Record { id: id(response), object, input, output });
    }

    fn kind(&self, choice: &Choice, part: usize) -> Item {
        match &choice.parts()[part].kind {
            PartKind::Reasoning => Item::Reasoning,
            PartKind::Text => Item::Message,
            PartKind::Call { name, .. } if self.tools.get(name).is_some_and(|t| t.custom) => {
                Item::Custom
            }
            PartKind::Call { .. } => Item::Function,
        }
    }

    fn text(&self, choice: &Choice, part: usize) -> String {
        let text = &choice.parts()[part].text;
        if self.kind(choice, part) == Item::Custom { custom_input(text, 0) } else { text.clone() }
    }

    /// An item when it is `done`, or else as it begins.
    fn item(&self, choice: &Choice, part: usize, done: bool) -> Value {
        let kind = self.kind(choice, part);
        let (prefix, _, field) = kind.names();
        let mut item = match &choice.parts()[part].kind {
            PartKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": []}),
            PartKind::Text => json!({"type": "message", "role": "assistant", "content": []}),
            PartKind::Call { name, .. } => {
                let tool = self.tools.get(name);
                let mut call = json!({
                    "type": if kind == Item::Custom { "custom_tool_call" } else { "function_call" },
                    "call_id": choice.part_id("call", part),
                    "name": tool.map_or(name, |tool| &tool.name),
                    field: "",
                });
                if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        item["id"] = choice.part_id(prefix, part).into();
        item["status"] = "in_progress".into();
        if done {
            let text = self.text(choice, part);
            kind.fill(&mut item, &text, item_status(choice, part));
            if kind == Item::Reasoning && self.includes_reasoning {
                item["encrypted_content"] = format!("{REASONING_PREFIX}{text}").into();
            }
        }
        item
    }

    fn open_item(&mut self, choice: &Choice, part: usize, out: &mut Events) {
        let (kind, item) = (self.kind(choice, part), self.item(choice, part, false));
        if let Some(sent) = &mut self.sent {
            sent.push((kind, item.clone(), String::new()));
        }
        self.emit("output_item.added", json!({"output_index": part, "item": item}), out);
        if let Some(content) = kind.content("") {
            self.emit("content_part.added", self.about(choice, part, "part", content), out);
        }
    }

    fn extend_item(&mut self, choice: &Choice, delta: &Delta, out: &mut Events) {
        let kind = self.kind(choice, delta.part);
        let text = match kind {
            Item::Custom => custom_input(&choice.parts()[delta.part].text, delta.bytes.start),
            _ => choice.added(delta).into(),
        };
        if let Some(sent) = &mut self.sent {
            sent[delta.part].2.push_str(&text);
        }
        if !text.is_empty() {
            let event = self.about(choice, delta.part, "delta", text.into());
            self.emit(&format!("{}.delta", kind.names().1), event, out);
        }
    }

    fn close_item(&mut self, choice: &Choice, part: usize, out: &mut Events) {
        // Codex runs every call that is reported done, so one that was cut off never is.
        if matches!(choice.parts()[part].kind, PartKind::Call { complete: false, .. }) {
            return;
        }
        let (kind, text) = (self.kind(choice, part), self.text(choice, part));
        let (_, stem, field) = kind.names();
        self.emit(
            &format!("{stem}.done"),
            self.about(choice, part, field, text.as_str().into()),
            out,
        );
        if let Some(content) = kind.content(&text) {
            self.emit("content_part.done", self.about(choice, part, "part", content), out);
        }
        let item = self.item(choice, part, true);
        self.emit("output_item.done", json!({"output_index": part, "item": item}), out);
    }

    /// An event about the inside of an item.
    fn about(&self, choice: &Choice, part: usize, field: &str, value: Value) -> Value {
        let kind = self.kind(choice, part);
        let mut event =
            json!({"item_id": choice.part_id(kind.names().0, part), "output_index": part});
        event[field] = value;
        if matches!(kind, Item::Reasoning | Item::Message) {
            event["content_index"] = 0.into();
        }
        if kind == Item::Message && field != "part" {
            event["logprobs"] = json!([]);
        }
        event
    }

    fn emit(&mut self, kind: &str, mut event: Value, out: &mut Events) {
        event["type"] = format!("response.{kind}").into();
        event["sequence_number"] = self.next_event.into();
        self.next_event += 1;
        out.typed(event);
    }
}

fn status(choice: &Choice) -> &'static str {
    if choice.finish == Some(Finish::Length) { "incomplete" } else { "completed" }
}

fn item_status(choice: &Choice, part: usize) -> &'static str {
    match choice.parts()[part].kind {
        PartKind::Call { complete: false, .. } => "incomplete",
        PartKind::Text | PartKind::Reasoning if part + 1 == choice.parts().len() => status(choice),
        _ => "completed",
    }
}
