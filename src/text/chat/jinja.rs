//! Chat templates as `transformers` renders them.

use std::path::Path;

use anyhow::Context;
use deepseek_recipe_core::json::stringify_python_style;
use minijinja::{
    Environment, Error, ErrorKind,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde_json::{Map, Value, json};

use super::{
    Chat, Prompt,
    template_features::Features,
    template_messages::{OPEN_END, messages, quote_strings},
};
use crate::{
    model::files,
    text::{END_THINK, THINK, grammar::ToolChoice, tokenizer::Tokenizer},
};

const NAME: &str = "chat template";

pub struct Jinja {
    pub(super) features: Features,
    template: Template,
}

struct Template {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    tokens: Map<String, Value>,
}

impl Template {
    fn render(&self, mut context: Value) -> Result<String, Error> {
        for (name, token) in &self.tokens {
            context[name] = token.clone();
        }
        self.environment.get_template(NAME)?.render(Serde(&context))
    }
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
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        // Jinja reads every kind of line ending as a newline.
        let source = crate::bom::strip(source).replace("\r\n", "\n");
        environment.add_template_owned(NAME, source.clone())?;
        let settings = settings.as_object().into_iter().flatten();
        let tokens = settings
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), Self::token_text(token)?.into())))
            .collect();
        let template = Template { environment, tokens };
        let features = Features::probe(&source, tokenizer, |context| template.render(context).ok());
        Ok(Self { features, template })
    }

    /// The spelling of a token that `tokenizer_config.json` names, in either of its two forms.
    pub fn token_text(token: &Value) -> Option<&str> {
        token.as_str().or_else(|| token["content"].as_str())
    }

    pub fn render(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Prompt, String> {
        let mut markup = self.features.markup;
        // A call that opens with ordinary text cannot be barred, so the model is not told of the tools.
        let opens_with_text = markup.calls.is_some_and(|calls| !calls.text_openers().is_empty());
        let hides_tools = opens_with_text && chat.choice == ToolChoice::None;
        let tools = if hides_tools { &[][..] } else { &chat.tools };

        let mut context = Value::Object(chat.variables.clone());
        if !tools.is_empty() && !self.features.is_generic() {
            let tools = tools.iter();
            context["tools"] = tools
                .map(|tool| json!({"type": "function", "function": tool.definition}))
                .collect();
        }
        quote_strings(&mut context, tokenizer);
        context["messages"] = messages(chat, tools, &self.features, tokenizer).into();
        let is_open = chat.open_turn().is_some();
        context["add_generation_prompt"] = (!is_open).into();
        if let Some(thinking) = chat.thinking {
            context["thinking"] = thinking.into();
            context["enable_thinking"] = thinking.into();
        }
        let mut text = self.template.render(context).map_err(|error| error.to_string())?;
        if is_open {
            text.truncate(text.rfind(OPEN_END).ok_or("the template leaves out the last message")?);
        }

        let ends_with = |tag| markup.end_think.is_some() && text.trim_end().ends_with(tag);
        let in_reasoning = ends_with(THINK);
        if is_open || in_reasoning || ends_with(END_THINK) {
            markup = markup.without_reasoning_start();
        }
        markup.phrases = markup.phrases.filter(|_| chat.asks_to_think());
        Ok(Prompt { text, in_reasoning, markup })
    }
}

/// The local time, as Python's `datetime.now().strftime` writes it.
fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// Python's `json.dumps`. minijinja's own filter escapes for HTML.
fn to_json(Serde(value): Serde<Value>, options: Kwargs) -> Result<String, Error> {
    Ok(match options.get::<Option<u8>>("indent")? {
        Some(indent) => indented(&value, &" ".repeat(indent.into()), "\n"),
        None => stringify_python_style(&value),
    })
}

/// `newline` ends with the indentation of `value` itself. serde_json would spell floats another way.
fn indented(value: &Value, indent: &str, newline: &str) -> String {
    let inner = format!("{newline}{indent}");
    let item = |item| indented(item, indent, &inner);
    let (open, close, items): (_, _, Vec<_>) = match value {
        Value::Array(items) if !items.is_empty() => ('[', ']', items.iter().map(item).collect()),
        Value::Object(fields) if !fields.is_empty() => {
            let field = |(name, field)| format!("{}: {}", json!(name), item(field));
            ('{', '}', fields.iter().map(field).collect())
        }
        _ => return stringify_python_style(value),
    };
    format!("{open}{inner}{}{newline}{close}", items.join(&format!(",{inner}")))
}
