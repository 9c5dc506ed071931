//! A conversation as the `messages` of a template. What the template has no place for, be it tools,
//! calls or results, is written into the content of messages that it does show.

use std::collections::HashMap;

use deepseek_recipe_core::json::stringify_python_style;
use serde_json::{Value as Json, json};

use super::{
    Call, Chat, Message, Turn, results_in_order,
    template::{Author::Client, Dict, Text, Value},
    template_features::Features,
};
use crate::text::{CLOSE_CALL, CallMarkup, GRANITE_CALL, OPEN_CALL, grammar::Tool};

/// Stands where the prompt must end when the last turn is continued. It is transformers' own tag, whose
/// space shows whether the template trims the turn.
pub const OPEN_END: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

const REASONING: &str = "reasoning_content";

const BEFORE_TOOLS: &str = "You can call these tools, whose parameters are given as JSON schemas:";
const AFTER_TOOLS: &str = "To call tools, write <tool_call> and then a JSON list of calls, like this:\n\
    <tool_call>[{\"name\": \"tool_name\", \"arguments\": {\"parameter\": \"value\"}}]\n\
    You will be sent the results, and may then call more tools. \
    If you need no tool, answer in plain text.";

/// Without these words, a small model repeats its call or echoes the result.
const AFTER_RESULT: &str = "Using this result, answer my question.";
const AFTER_RESULTS: &str = "Using these results, answer my question.";

/// `tools` are those that the model is to see.
pub fn messages(chat: &Chat, tools: &[Tool], features: &Features) -> Value {
    let mut writer =
        Writer { features, names: &chat.names, messages: Vec::new(), after_result: false };
    let is_result = |message: &Message| matches!(message, Message::ToolResult { .. });
    let (mut calls, mut at): (&[Call], _) = (&[], 0);
    for run in chat.messages.chunk_by(|a, b| is_result(a) && is_result(b)) {
        match &run[0] {
            Message::System(text) | Message::Reminder(text) => {
                writer.push(writer.entry(at, "system", text));
            }
            Message::User(text) => writer.push(writer.entry(at, "user", text)),
            Message::Assistant(turn) => {
                calls = &turn.calls;
                writer.turn(at, turn, chat.continue_last && at + 1 == chat.messages.len());
            }
            Message::ToolResult { .. } => writer.results(at, run, calls),
        }
        at += run.len();
    }
    if features.is_generic() && !tools.is_empty() {
        writer.describe(tools);
    }
    writer.messages.into_iter().map(Entry::into_value).collect()
}

/// A tool's definition, or a call with its `id`, as OpenAI wraps them.
pub fn function_entry(id: Option<&str>, function: Value) -> Value {
    let mut entry: Dict = id.map(|id| ("id".into(), client(id))).into_iter().collect();
    entry.extend(Value::dict([("type", "function".into()), ("function", function)]));
    entry.into()
}

struct Entry {
    role: &'static str,
    content: Text,
    others: Dict,
}

impl Entry {
    fn new(role: &'static str, content: &str) -> Self {
        Self { role, content: Text::new(content, Client), others: Dict::new() }
    }

    /// The content, ready for more on a line of its own.
    fn new_line(&mut self) -> &mut Text {
        let newline = if self.content.is_empty() { "" } else { "\n" };
        self.content.push_str(newline)
    }

    fn into_value(self) -> Value {
        // transformers repeats the reasoning under the name that some templates have for it.
        let reasoning = self.others.get(&Value::from(REASONING)).cloned();
        let mut message: Dict =
            reasoning.map(|text| ("thinking".into(), text)).into_iter().collect();
        message.extend(Value::dict([("role", self.role.into()), ("content", self.content.into())]));
        message.extend(self.others);
        message.into()
    }
}

struct Writer<'a> {
    features: &'a Features,
    names: &'a HashMap<usize, String>,
    messages: Vec<Entry>,
    /// The last message is a result in the user's name. Many templates refuse a second user's message.
    after_result: bool,
}

impl Writer<'_> {
    /// An entry for the chat's message at `at`, with its name.
    fn entry(&self, at: usize, role: &'static str, content: &str) -> Entry {
        let name = self.names.get(&at).map(|name| ("name".into(), client(name)));
        Entry { others: name.into_iter().collect(), ..Entry::new(role, content) }
    }

    fn push(&mut self, message: Entry) {
        match self.messages.last_mut() {
            Some(last) if message.role == "user" && self.after_result => {
                last.new_line().push(&message.content);
            }
            _ => {
                self.messages.push(message);
                self.after_result = false;
            }
        }
    }

    fn turn(&mut self, at: usize, turn: &Turn, is_open: bool) {
        let mut message = self.entry(at, "assistant", &turn.content);
        message.content.push_str(if is_open { OPEN_END } else { "" });
        if !turn.reasoning.is_empty() {
            message.others.insert(REASONING.into(), client(&turn.reasoning));
        }
        if !turn.calls.is_empty() && self.features.shows_calls {
            let call = |call: &Call| {
                let arguments = Value::fields(&call.parameters(), Client).into();
                let function =
                    Value::dict([("name", client(&call.name)), ("arguments", arguments)]);
                function_entry(Some(&call.id), function.into())
            };
            message.others.insert("tool_calls".into(), turn.calls.iter().map(call).collect());
        } else if !turn.calls.is_empty() {
            self.spell(&turn.calls, message.new_line());
        }
        self.push(message);
    }

    /// Writes calls as the model does.
    fn spell(&self, calls: &[Call], out: &mut Text) {
        let name_first = |call: &Call| json!({"name": call.name, "arguments": call.parameters()});
        let (opener, spell): (_, fn(&Call) -> Json) = match self.features.markup.calls {
            Some(CallMarkup::Hermes { .. }) => {
                for (index, call) in calls.iter().enumerate() {
                    out.push_str(if index == 0 { "" } else { "\n" }).push_str(OPEN_CALL);
                    let call = stringify_python_style(&name_first(call));
                    out.write(&format!("\n{call}\n"), Client).push_str(CLOSE_CALL);
                }
                return;
            }
            Some(CallMarkup::Granite(_)) if self.features.opens_list_with_token => {
                (GRANITE_CALL, name_first)
            }
            Some(CallMarkup::Granite(_)) => {
                (OPEN_CALL, |call| json!({"arguments": call.parameters(), "name": call.name}))
            }
            _ => (OPEN_CALL, name_first),
        };
        out.push_str(opener)
            .write(&stringify_python_style(&calls.iter().map(spell).collect()), Client);
    }

    /// Writes a run of results. Calls that are spelled here have no ids, so their results take their order.
    fn results(&mut self, start: usize, run: &[Message], calls: &[Call]) {
        let results = results_in_order(run, if self.features.shows_calls { &[] } else { calls });
        if let Some(role) = self.features.result_role {
            for (at, content) in results {
                let Message::ToolResult { call_id, .. } = &run[at] else { continue };
                let mut result = self.entry(start + at, role, content);
                result.others.insert("tool_call_id".into(), client(call_id));
                self.push(result);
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
        self.push(Entry::new("user", &text));
        self.after_result = true;
    }

    /// Tells the model of `tools` after its system prompt, or else before the first message.
    fn describe(&mut self, tools: &[Tool]) {
        let tools: Vec<_> = tools.iter().map(|t| stringify_python_style(&t.definition)).collect();
        let mut text = Text::default();
        text.push_str(BEFORE_TOOLS).push_str("\n").write(&tools.join("\n"), Client);
        text.push_str("\n\n").push_str(AFTER_TOOLS);
        let role = if self.features.shows_system { "system" } else { "user" };
        match self.messages.first_mut().filter(|first| first.role == role) {
            Some(first) if role == "system" => _ = first.content.push_str("\n\n").push(&text),
            Some(first) => {
                text.push_str("\n\n").push(&first.content);
                first.content = text;
            }
            None => self.messages.insert(0, Entry { role, content: text, others: Dict::new() }),
        }
    }
}

fn client(text: &str) -> Value {
    Text::new(text, Client).into()
}
