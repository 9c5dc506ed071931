//! Chat templates as `transformers` renders them.

use std::path::Path;

use anyhow::Context;
use deepseek_recipe_core::json::stringify_python_style;
use minijinja::{
    Environment, Error, ErrorKind,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use serde_json::{Map, Value, json, ser::PrettyFormatter};

use super::{Chat, Message, Prompt};
use crate::{
    model::files,
    text::{CLOSE_CALL, CallMarkup, END_THINK, Markup, OPEN_CALL, THINK, tokenizer::Tokenizer},
};

const NAME: &str = "chat template";

/// Stands where the prompt must end when the last turn is continued. A noncharacter.
const OPEN_END: char = '\u{FDD1}';

pub struct Jinja {
    pub(super) markup: Markup,
    environment: Environment<'static>,
    /// `bos_token` and the like.
    tokens: Map<String, Value>,
}

impl Jinja {
    /// Takes the template from `file`, or else from the tokenizer's folder or `settings`, which is
    /// its `tokenizer_config.json`. A base model has none.
    pub fn load(
        dir: &Path,
        settings: &Value,
        file: Option<&Path>,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Option<Self>> {
        let own_file = dir.join("chat_template.jinja");
        if let Some(file) = file.or(files::exists(&own_file).then_some(&own_file)) {
            let load = || Self::new(&files::read_to_string(file)?, settings, tokenizer);
            return load().map(Some).with_context(|| format!("cannot load {}", file.display()));
        }
        let source = match &settings["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|one| one["name"] == "default").map(|one| &one["template"])
            }
            only => Some(only),
        };
        let template =
            source.and_then(Value::as_str).map(|source| Self::new(source, settings, tokenizer));
        template.transpose().with_context(|| format!("bad chat template in {}", dir.display()))
    }

    pub fn new(source: &str, settings: &Value, tokenizer: &Tokenizer) -> anyhow::Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        // Jinja reads every kind of line ending as a newline.
        let source = source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n");
        let markup = markup(&source, tokenizer);
        environment.add_template_owned(NAME, source)?;
        let settings = settings.as_object().into_iter().flatten();
        let tokens = settings
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), Self::token_text(token)?.into())))
            .collect();
        Ok(Self { markup, environment, tokens })
    }

    /// The spelling of a token that `tokenizer_config.json` names, in either of its two forms.
    pub fn token_text(token: &Value) -> Option<&str> {
        token.as_str().or_else(|| token["content"].as_str())
    }

    pub fn render(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Prompt, String> {
        let mut messages: Vec<_> = chat.messages.iter().map(message).collect();
        let open_turn = chat.open_turn();
        if let (Some(turn), Some(last)) = (open_turn, messages.last_mut()) {
            last["content"] = format!("{}{OPEN_END}", turn.content).into();
        }
        let mut context = Value::Object(chat.variables.clone());
        context["messages"] = messages.into();
        if !chat.tools.is_empty() && self.markup.calls.is_some() {
            let tools = chat.tools.iter();
            context["tools"] = tools
                .map(|tool| json!({"type": "function", "function": tool.definition}))
                .collect();
        }
        quote_strings(&mut context, tokenizer);
        context["add_generation_prompt"] = open_turn.is_none().into();
        for (name, token) in &self.tokens {
            context[name] = token.clone();
        }
        let template = self.environment.get_template(NAME);
        let rendered = template.and_then(|template| template.render(Serde(&context)));
        let mut text = rendered.map_err(|error| error.to_string())?;
        if open_turn.is_some() {
            text.truncate(text.rfind(OPEN_END).ok_or("the template leaves out the last message")?);
        }
        let in_reasoning = self.markup.end_think.is_some() && text.trim_end().ends_with(THINK);
        Ok(Prompt { text, in_reasoning })
    }
}

/// The markup that a template has its model write, as far as the tokenizer has tokens for it.
fn markup(source: &str, tokenizer: &Tokenizer) -> Markup {
    // Some templates put XML between the same two tokens.
    let writes_json = source.contains(OPEN_CALL) && !source.contains("<function=");
    let tokens = tokenizer.id(OPEN_CALL).zip(tokenizer.id(CLOSE_CALL)).filter(|_| writes_json);
    Markup {
        end_think: tokenizer.id(END_THINK),
        calls: tokens.map(|(open, close)| CallMarkup::Hermes { open, close }),
    }
}

fn message(message: &Message) -> Value {
    match message {
        Message::System(text) | Message::Reminder(text) => {
            json!({"role": "system", "content": text})
        }
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::ToolResult { call_id, content } => {
            json!({"role": "tool", "tool_call_id": call_id, "content": content})
        }
        Message::Assistant(turn) => {
            let mut message = json!({"role": "assistant", "content": turn.content});
            if !turn.reasoning.is_empty() {
                message["reasoning_content"] = turn.reasoning.as_str().into();
            }
            if !turn.calls.is_empty() {
                let calls = turn.calls.iter().map(|call| {
                    let function = json!({"name": call.name, "arguments": call.parameters()});
                    json!({"id": call.id, "type": "function", "function": function})
                });
                message["tool_calls"] = calls.collect();
            }
            message
        }
    }
}

fn quote_strings(value: &mut Value, tokenizer: &Tokenizer) {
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

/// Python's `json.dumps`. minijinja's own filter escapes for HTML.
fn to_json(Serde(value): Serde<Value>, options: Kwargs) -> Result<String, Error> {
    let Some(indent) = options.get::<Option<u8>>("indent")? else {
        return Ok(stringify_python_style(&value));
    };
    let (indent, mut text) = (vec![b' '; indent.into()], Vec::new());
    let formatter = PrettyFormatter::with_indent(&indent);
    value
        .serialize(&mut serde_json::Serializer::with_formatter(&mut text, formatter))
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
