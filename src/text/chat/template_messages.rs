//! A conversation as the `messages` of a template. What the template has no place for, be it tools,
//! calls or results, is written into the content of messages that it does show.

use std::collections::HashMap;

use deepseek_recipe_core::json::stringify_python_style;
use serde_json::{Value, json};

use super::{Call, Chat, Message, Turn, template_features::Features};
use crate::text::{
    CLOSE_CALL, CallMarkup, END_THINK, GRANITE_CALL, OPEN_CALL, THINK, grammar::Tool,
    tokenizer::Tokenizer,
};

/// Stands where the prompt must end when the last turn is continued. A noncharacter.
pub const OPEN_END: char = '\u{FDD1}';

const BEFORE_TOOLS: &str = "You can call these tools, whose parameters are given as JSON schemas:";
const AFTER_TOOLS: &str = "To call tools, write <tool_call> and then a JSON list of calls, like this:\n\
    <tool_call>[{\"name\": \"tool_name\", \"arguments\": {\"parameter\": \"value\"}}]\n\
    You will be sent the results, and may then call more tools. \
    If you need no tool, answer in plain text.";

/// Without these words, a small model repeats its call or echoes the result.
const AFTER_RESULT: &str = "Using this result, answer my question.";
const AFTER_RESULTS: &str = "Using these results, answer my question.";

/// The messages, with all of the client's text quoted. `tools` are those that the model is to see.
pub fn messages(
    chat: &Chat,
    tools: &[Tool],
    features: &Features,
    tokenizer: &Tokenizer,
) -> Vec<Value> {
    let mut writer = Writer { features, tokenizer, messages: Vec::new(), after_result: false };
    let is_result = |message: &Message| matches!(message, Message::ToolResult { .. });
    let (mut calls, mut seen): (&[Call], _) = (&[], 0);
    for run in chat.messages.chunk_by(|a, b| is_result(a) && is_result(b)) {
        seen += run.len();
        match &run[0] {
            Message::System(text) | Message::Reminder(text) => writer.say("system", text),
            Message::User(text) => writer.say("user", text),
            Message::Assistant(turn) => {
                calls = &turn.calls;
                writer.turn(turn, chat.continue_last && seen == chat.messages.len());
            }
            Message::ToolResult { .. } => writer.results(run, calls),
        }
    }
    if features.is_generic() && !tools.is_empty() {
        writer.describe(tools);
    }
    writer.messages
}

struct Writer<'a> {
    features: &'a Features,
    tokenizer: &'a Tokenizer,
    messages: Vec<Value>,
    /// The last message is a result in the user's name. Many templates refuse a second user's message.
    after_result: bool,
}

impl Writer<'_> {
    fn push(&mut self, mut message: Value) {
        quote_strings(&mut message, self.tokenizer);
        self.messages.push(message);
        self.after_result = false;
    }

    /// Adds quoted text to the last message, on a line of its own.
    fn append(&mut self, text: &str) {
        if let Some(Value::String(content)) = self.messages.last_mut().map(|m| &mut m["content"]) {
            content.push_str(if content.is_empty() { "" } else { "\n" });
            content.push_str(text);
        }
    }

    fn say(&mut self, role: &str, text: &str) {
        if role == "user" && self.after_result {
            self.append(&self.tokenizer.quote(text));
        } else {
            self.push(json!({"role": role, "content": text}));
        }
    }

    fn turn(&mut self, turn: &Turn, is_open: bool) {
        let (mut reasoning, mut content) = (turn.reasoning.as_str(), turn.content.as_str());
        // The template would do this, but cannot see the tags once they are quoted.
        if self.features.splits_reasoning
            && reasoning.is_empty()
            && let Some((before, after)) = content.split_once(END_THINK)
        {
            reasoning = before.rsplit(THINK).next().unwrap_or(before).trim_matches('\n');
            content = after.trim_start_matches('\n');
        }
        let content = if is_open { format!("{content}{OPEN_END}") } else { content.into() };
        let mut message = json!({"role": "assistant", "content": content});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        let has_calls = !turn.calls.is_empty();
        if has_calls && self.features.shows_calls {
            let call = |c: &Call| json!({"id": c.id, "type": "function", "function": function(c)});
            message["tool_calls"] = turn.calls.iter().map(call).collect();
        }
        self.push(message);
        if has_calls && !self.features.shows_calls {
            self.append(&self.spell(&turn.calls));
        }
    }

    /// Calls as the model writes them.
    fn spell(&self, calls: &[Call]) -> String {
        let text =
            |value: Value| self.tokenizer.quote(&stringify_python_style(&value)).into_owned();
        let list = |call: fn(&Call) -> Value| text(calls.iter().map(call).collect());
        match self.features.markup.calls {
            Some(CallMarkup::Hermes { .. }) => {
                let one = |call| format!("{OPEN_CALL}\n{}\n{CLOSE_CALL}", text(function(call)));
                calls.iter().map(one).collect::<Vec<_>>().join("\n")
            }
            Some(CallMarkup::Granite(_)) if self.features.opens_list_with_token => {
                format!("{GRANITE_CALL}{}", list(function))
            }
            Some(CallMarkup::Granite(_)) => {
                let call = |call: &Call| json!({"arguments": call.parameters(), "name": call.name});
                format!("{OPEN_CALL}{}", list(call))
            }
            _ => format!("{OPEN_CALL}{}", list(function)),
        }
    }

    /// Writes a run of results. Calls that are spelled here have no ids, so their results take their order.
    fn results(&mut self, run: &[Message], calls: &[Call]) {
        let mut results: Vec<_> = run
            .iter()
            .filter_map(|message| match message {
                Message::ToolResult { call_id, content } => Some((call_id, content)),
                _ => None,
            })
            .collect();
        if !self.features.shows_calls {
            let ranks: HashMap<_, _> = calls.iter().map(|c| &c.id).zip(0..).collect();
            results.sort_by_cached_key(|(id, _)| ranks.get(id).copied().unwrap_or(0));
        }
        if let Some(role) = self.features.result_role {
            for (id, content) in results {
                self.push(json!({"role": role, "tool_call_id": id, "content": content}));
            }
            return;
        }
        let text = match &results[..] {
            [(_, content)] => format!("The result is:\n{content}\n\n{AFTER_RESULT}"),
            _ => {
                let each = results.iter().zip(1..);
                let each = each.map(|((_, content), n)| format!("Result {n} is:\n{content}\n\n"));
                each.collect::<String>() + AFTER_RESULTS
            }
        };
        self.say("user", &text);
        self.after_result = true;
    }

    /// Tells the model of `tools` after its system prompt, or else before the first message.
    fn describe(&mut self, tools: &[Tool]) {
        let tools: Vec<_> = tools.iter().map(|t| stringify_python_style(&t.definition)).collect();
        let tools = tools.join("\n");
        let text = format!("{BEFORE_TOOLS}\n{}\n\n{AFTER_TOOLS}", self.tokenizer.quote(&tools));
        let role = if self.features.shows_system { "system" } else { "user" };
        match self.messages.first_mut().filter(|first| first["role"] == role) {
            Some(first) => {
                let content = first["content"].as_str().unwrap_or_default();
                let both = if role == "system" { [content, &text] } else { [&text, content] };
                first["content"] = both.join("\n\n").into();
            }
            None => self.messages.insert(0, json!({"role": role, "content": text})),
        }
    }
}

fn function(call: &Call) -> Value {
    json!({"name": call.name, "arguments": call.parameters()})
}

/// Quotes every string and key in `value`.
pub fn quote_strings(value: &mut Value, tokenizer: &Tokenizer) {
    match value {
        Value::String(text) => *text = tokenizer.quote(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(|item| quote_strings(item, tokenizer)),
        Value::Object(fields) => {
            for (name, mut item) in std::mem::take(fields) {
                quote_strings(&mut item, tokenizer);
                fields.insert(tokenizer.quote(&name).into_owned(), item);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
