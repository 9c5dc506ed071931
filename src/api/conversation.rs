//! What the three chat dialects share: from messages, tools and a format to a prompt and a grammar.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{
    Service,
    error::ApiError,
    field::Field,
    job::Task,
    options::{self, Options},
};
use crate::{
    request::Grammar,
    text::{
        chat::{Chat, ChatFormat, Effort, Message, Prompt, Turn},
        grammar::{Fault, Format, Reply, Tool, ToolChoice},
        tokenizer::Source,
    },
};

const MAX_TOOLS: usize = 512;
const MAX_TOOL_NAME_BYTES: usize = 256;
/// For one schema, regular expression or grammar, and for one tool with its description.
const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_TOOLS_BYTES: usize = 2 << 20;

/// Whether the model reasons before it answers, and how hard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thinking {
    pub enabled: bool,
    pub effort: Effort,
}

impl Thinking {
    /// The efforts of all three dialects. `None` turns thinking off.
    pub const EFFORTS: &[(&str, Option<Effort>)] = &[
        ("none", None),
        ("minimal", Some(Effort::Low)),
        ("low", Some(Effort::Low)),
        ("medium", Some(Effort::Low)),
        ("high", Some(Effort::High)),
        ("xhigh", Some(Effort::Max)),
        ("max", Some(Effort::Max)),
    ];
}

pub struct Conversation<'a> {
    pub chat: Chat,
    pub choice: ToolChoice,
    pub parallel_calls: bool,
    service: &'a Service,
    /// Where the messages came from.
    messages: Field<'a>,
    /// Where the format came from.
    format_path: String,
}

impl<'a> Conversation<'a> {
    /// Starts from the server's defaults and the body's `chat_template_kwargs`. `effort` is the
    /// dialect's field for it. Naming an effort turns thinking on, unless a switch says otherwise.
    pub fn new(
        service: &'a Service,
        body: &Field,
        messages: Field<'a>,
        effort: &Field,
    ) -> Result<Self, ApiError> {
        let given = body.get("chat_template_kwargs");
        let mut variables = service.settings.template_variables.clone();
        variables.extend(given.object()?.cloned().unwrap_or_default());
        let mut thinking = service.settings.thinking;
        for field in [&given.get("reasoning_effort"), effort] {
            if let Some(effort) = field.word(Thinking::EFFORTS)? {
                thinking =
                    Thinking { enabled: effort.is_some(), effort: effort.unwrap_or_default() };
            }
        }
        let switch = body.get("thinking");
        let switch = match switch.value {
            Value::Object(_) => switch.get("type").word(&[
                ("enabled", true),
                ("adaptive", true),
                ("disabled", false),
            ])?,
            _ => switch.flag()?,
        };
        let switch = given.first_of(&["thinking", "enable_thinking"]).flag()?.or(switch);
        let chat = Chat {
            thinking: switch.unwrap_or(thinking.enabled),
            effort: thinking.effort,
            variables,
            ..Chat::default()
        };
        let (choice, format_path) = (ToolChoice::Auto, String::new());
        Ok(Self { chat, choice, parallel_calls: true, service, messages, format_path })
    }

    pub fn push(&mut self, message: Message) {
        self.chat.messages.push(message);
    }

    /// The assistant's turn at the end of the history, begun if need be. Some dialects send one
    /// turn as several messages.
    pub fn turn(&mut self) -> &mut Turn {
        if !matches!(self.chat.messages.last(), Some(Message::Assistant(_))) {
            self.push(Message::Assistant(Turn::default()));
        }
        match self.chat.messages.last_mut() {
            Some(Message::Assistant(turn)) => turn,
            _ => unreachable!("the last message is the assistant's"),
        }
    }

    /// `definition` is what the model is shown of the tool in `field`.
    pub fn add_tool(&mut self, field: &Field, definition: Value) -> Result<(), ApiError> {
        let name = definition["name"].as_str().unwrap_or_default();
        let is_plain = |c: char| !c.is_control() && !matches!(c, '"' | '<' | '>');
        if name.is_empty() || name.len() > MAX_TOOL_NAME_BYTES || !name.chars().all(is_plain) {
            let rule =
                format!("must be 1 to {MAX_TOOL_NAME_BYTES} bytes on one line, without \"<>");
            return Err(field.get("name").invalid(rule));
        }
        let schema = &definition["parameters"];
        if !schema.is_object() && !schema.is_null() {
            return Err(field.invalid("must describe its parameters with a JSON schema object"));
        }
        if self.chat.tools.len() == MAX_TOOLS {
            return Err(ApiError::invalid("tools", format!("may have at most {MAX_TOOLS} items")));
        }
        check_size(field)?;
        let strict = field.get("strict").is_set()?;
        self.chat.tools.push(Tool { name: name.into(), definition, strict });
        Ok(())
    }

    pub fn set_format(&mut self, format: Option<(Format, Field)>) {
        if let Some((format, field)) = format {
            (self.chat.format, self.format_path) = (Some(format), field.path);
        }
    }

    fn render(&self) -> Result<Prompt, ApiError> {
        if self.chat.messages.is_empty() {
            return Err(self.messages.invalid("must not be empty"));
        }
        let prompt = self.format()?.render(&self.chat, &self.service.text.tokenizer);
        prompt.map_err(|why| self.messages.invalid(format!("was rejected: {why}")))
    }

    pub fn encode(&self) -> Result<Vec<u32>, ApiError> {
        options::encode(self.service, &self.messages, &self.render()?.text, Source::Template)
    }

    pub fn tasks(&self, mut options: Options) -> Result<Vec<Task>, ApiError> {
        let markup = self.format()?.markup();
        self.check_tools(markup.is_some())?;
        let Prompt { text, in_reasoning } = self.render()?;
        super::shedding::check(self.service, &options.request, &text, Source::Template)?;
        let mut prompt = options::encode(self.service, &self.messages, &text, Source::Template)?;
        let reply = Reply {
            format: self.chat.format.as_ref(),
            tools: if markup.is_some() { &self.chat.tools } else { &[] },
            choice: &self.choice,
            parallel_calls: self.parallel_calls,
            in_reasoning,
            markup,
        };
        options.request.grammar = grammar(self.service, &reply, &self.format_path)?;
        let reading = &mut options.reading;
        reading.markup = markup;
        reading.in_reasoning = in_reasoning;
        reading.parses_calls = !reply.tools.is_empty() && self.choice != ToolChoice::None;
        reading.at_start = !self.chat.continue_last && reply.format.is_none();
        let mut tasks = Vec::new();
        options.add_tasks(self.service, &self.messages, &mut prompt, &mut tasks)?;
        Ok(tasks)
    }

    fn format(&self) -> Result<&'a ChatFormat, ApiError> {
        self.service.text.chat.as_ref().ok_or_else(|| {
            self.messages
                .invalid("needs a chat template, and this model has none: see --chat-template")
        })
    }

    fn check_tools(&self, can_call: bool) -> Result<(), ApiError> {
        let tools = &self.chat.tools;
        let names: HashSet<_> = tools.iter().map(|tool| &tool.name).collect();
        let bytes: usize = tools.iter().map(|tool| tool.definition.to_string().len()).sum();
        let (param, complaint) = match &self.choice {
            ToolChoice::Required if tools.is_empty() => ("tool_choice", "needs `tools`".into()),
            ToolChoice::Among { names: chosen, .. }
                if chosen.is_empty() || !chosen.iter().all(|name| names.contains(name)) =>
            {
                ("tool_choice", "must name tools that are in `tools`".into())
            }
            _ if names.len() < tools.len() => ("tools", "has two tools of one name".into()),
            _ if bytes > MAX_TOOLS_BYTES => ("tools", format!("exceeds {MAX_TOOLS_BYTES} bytes")),
            choice if !can_call && !tools.is_empty() && *choice != ToolChoice::None => (
                "tools",
                "is not supported for this model: only DeepSeek-V4's calls are parsed".into(),
            ),
            _ => return Ok(()),
        };
        Err(ApiError::invalid(param, complaint))
    }
}

/// What the model is shown of a tool that its dialect does not spell as OpenAI Chat does.
pub fn tool_definition(name: &str, description: Option<&str>, parameters: &Value) -> Value {
    let mut definition = Map::from_iter([("name".into(), name.into())]);
    definition.extend(description.map(|text| ("description".into(), text.into())));
    definition.insert("parameters".into(), parameters.clone());
    definition.into()
}

/// The format in `typed`, an object such as `response_format`, or in SGLang's `fields` for it.
pub fn read_format<'a>(
    typed: Option<&Field<'a>>,
    fields: &Field<'a>,
) -> Result<Option<(Format, Field<'a>)>, ApiError> {
    let mut found = Vec::new();
    if let Some(typed) = typed
        && typed.object()?.is_some()
    {
        let kinds = [("text", None), ("json_object", Some(false)), ("json_schema", Some(true))];
        match typed.get("type").required()?.word(&kinds)?.flatten() {
            None => {}
            Some(false) => found.push((Format::JsonObject, typed.clone())),
            Some(true) => {
                let nested = typed.get("json_schema");
                let field =
                    if nested.is_absent() { typed } else { &nested }.get("schema").required()?;
                found.push((schema(&field)?, field));
            }
        }
    }
    let given = |name| Some(fields.get(name)).filter(|f| !f.is_absent() && f.value != "");
    if let Some(field) = given("json_schema") {
        found.push((schema(&field)?, field));
    }
    if let Some(field) = given("regex") {
        found.push((Format::Regex(field.required_text()?.into()), field));
    }
    if let Some(field) = given("ebnf") {
        found.push((Format::Ebnf(field.required_text()?.into()), field));
    }
    match &found[..] {
        [] => {}
        [(_, only)] => check_size(only)?,
        [(_, first), (_, second), ..] => {
            return Err(second.invalid(format!("cannot be used with `{}`", first.path)));
        }
    }
    Ok(found.pop())
}

/// A JSON schema, which SGLang's clients send inside a string.
fn schema(field: &Field) -> Result<Format, ApiError> {
    let schema = match field.value {
        Value::String(text) => serde_json::from_str(text).ok(),
        other => Some(other.clone()),
    };
    let schema = schema.filter(Value::is_object);
    schema.map(Format::JsonSchema).ok_or_else(|| field.invalid("must be a JSON schema object"))
}

/// The grammar for a format that constrains raw text, outside any chat.
pub fn text_grammar(
    service: &Service,
    format: Option<(Format, Field)>,
) -> Result<Option<Grammar>, ApiError> {
    let Some((format, field)) = format else { return Ok(None) };
    let reply = Reply {
        format: Some(&format),
        tools: &[],
        choice: &ToolChoice::None,
        parallel_calls: false,
        in_reasoning: false,
        markup: None,
    };
    grammar(service, &reply, &field.path)
}

fn grammar(
    service: &Service,
    reply: &Reply,
    format_path: &str,
) -> Result<Option<Grammar>, ApiError> {
    reply.grammar(&service.text.grammars).map_err(|fault| {
        let (param, why) = match fault {
            Fault::Format(why) => (format_path, why),
            Fault::Tools(why) => ("tools", why),
        };
        ApiError::invalid(param, format!("cannot be enforced: {why}"))
    })
}

fn check_size(field: &Field) -> Result<(), ApiError> {
    if field.value.to_string().len() > MAX_SCHEMA_BYTES {
        return Err(field.invalid(format!("exceeds {MAX_SCHEMA_BYTES} bytes")));
    }
    Ok(())
}

/// The text of a message's content: a string, or parts, which are joined by blank lines.
pub fn content_text(content: &Field) -> Result<String, ApiError> {
    join_parts(content, |part| Err(unsupported_part(part)))
}

/// The text of a tool's result. An agent cannot take a result back, and refusing an image in one
/// would end its conversation for good, so the model is told about it instead.
pub fn result_text(content: &Field) -> Result<String, ApiError> {
    if content.value.is_object() && content.value["type"].is_null() {
        return Ok(content.value.to_string());
    }
    join_parts(content, |_| {
        Ok("[A part that is not text was left out: this model reads only text.]")
    })
}

pub fn unsupported_part(part: &Field) -> ApiError {
    part.get("type").invalid("is not supported: this model reads only text")
}

fn join_parts<'a>(
    content: &Field<'a>,
    other: impl Fn(&Field) -> Result<&'static str, ApiError>,
) -> Result<String, ApiError> {
    let text = |part: Field<'a>| match part.value["type"].as_str() {
        None if part.value.is_object() => part.get("text").required_text(),
        None => part.required_text(),
        Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
            Ok(part.get("text").text()?.unwrap_or_default())
        }
        Some("refusal") => part.get("refusal").required_text(),
        Some(_) => other(&part),
    };
    let parts = content.one_or_many(usize::MAX)?.into_iter().map(text);
    Ok(parts.collect::<Result<Vec<_>, _>>()?.join("\n\n"))
}

/// A past call's arguments, which some clients resend as an object instead of its text.
pub fn arguments_text(arguments: &Field) -> String {
    match arguments.value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Adds a block to a turn's text, after a blank line if it is not the first.
pub fn append_block(text: &mut String, block: &str) {
    if !text.is_empty() && !block.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(block);
}
