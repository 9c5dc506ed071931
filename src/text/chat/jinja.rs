//! The chat format of a model that has a template, as transformers' `apply_chat_template` has it.

use std::path::Path;

use anyhow::Context;
use serde_json::{Map, Value as Json};

use super::{
    Chat, Prompt,
    template::{Author, Dict, Template, Value},
    template_features::{Features, own_calls},
    template_files::{self, Source},
    template_messages::{OPEN_END, function_entry, messages},
};
use crate::text::{END_THINK, THINK, grammar::ToolChoice, tokenizer::Tokenizer};

pub struct Jinja {
    default: Variant,
    /// For a conversation with tools, if the model has a second template for that.
    tool_use: Option<Variant>,
}

struct Variant {
    template: Template,
    features: Features,
    /// The variables that every rendering starts from.
    defaults: Dict,
}

impl Jinja {
    /// Takes the template from `file`, or else from the tokenizer's folder or `settings`, which is
    /// its `tokenizer_config.json`. A base model has none.
    pub fn load(
        dir: &Path,
        settings: &Json,
        file: Option<&Path>,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Option<Self>> {
        let [default, tool_use] = match file {
            Some(file) => [Some(Source::read(file)?), None],
            None => template_files::sources(dir, settings)?,
        };
        let tokens = template_files::special_tokens(dir, settings)?;
        let load = |Source { text, place }| {
            Variant::new(&text, &tokens, tokenizer).with_context(|| format!("cannot load {place}"))
        };
        let (default, tool_use) = match (default, tool_use) {
            (Some(default), tool_use) => (load(default)?, tool_use),
            (None, Some(only)) => (load(only)?, None),
            (None, None) => return Ok(None),
        };
        // Weir describes the tools itself where it could not read the calls that a template asks for.
        let tool_use = tool_use.filter(|source| own_calls(&source.text, tokenizer).is_some());
        let tool_use = tool_use.map(load).transpose()?.filter(|one| !one.features.is_generic());
        Ok(Some(Self { default, tool_use }))
    }

    /// Those of the template that shows tools.
    pub(super) fn features(&self) -> &Features {
        &self.tool_use.as_ref().unwrap_or(&self.default).features
    }

    pub fn render(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Prompt, String> {
        // A call that opens with ordinary text cannot be barred, so the model is not told of the tools.
        let calls = self.features().markup.calls;
        let opens_with_text = calls.is_some_and(|calls| !calls.text_openers().is_empty());
        let hides_tools = opens_with_text && chat.choice == ToolChoice::None;
        let tools = if hides_tools { &[][..] } else { &chat.tools };
        let Variant { template, features, defaults } =
            self.tool_use.as_ref().filter(|_| !tools.is_empty()).unwrap_or(&self.default);

        let mut variables = defaults.clone();
        variables.extend(Value::fields(&chat.variables, Author::Client));
        let mut set = |name: &str, value| variables.insert(name.into(), value);
        if !tools.is_empty() && !features.is_generic() {
            let definitions = tools.iter().map(|t| Value::from_json(&t.definition, Author::Client));
            set("tools", definitions.map(|definition| function_entry(None, definition)).collect());
        }
        set("messages", messages(chat, tools, features));
        set("add_generation_prompt", chat.adds_generation_prompt().into());
        if let Some(thinking) = chat.thinking {
            set("thinking", thinking.into());
            set("enable_thinking", thinking.into());
        }
        let mut text = template.render(&variables).map_err(|error| error.to_string())?;
        let is_open = chat.open_turn().is_some();
        if is_open {
            let end = text.rfind(OPEN_END.trim_end());
            let (before, after) =
                text.split_at(end.ok_or("the template leaves out the last message")?);
            text = text.part(before).strip(None, false, !after.starts_with(OPEN_END));
        }
        let text = tokenizer.quote_parts(&text, text.client_ranges()).into_owned();

        let mut markup = features.markup;
        let ends_with = |tag| markup.end_think.is_some() && text.trim_end().ends_with(tag);
        let in_reasoning = ends_with(THINK);
        if is_open || in_reasoning || ends_with(END_THINK) {
            markup = markup.without_reasoning_start();
        }
        markup.phrases = markup.phrases.filter(|_| chat.asks_to_think());
        Ok(Prompt { text, in_reasoning, markup })
    }
}

impl Variant {
    fn new(
        source: &str,
        tokens: &Map<String, Json>,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Self> {
        let template = Template::compile(crate::bom::strip(source))?;
        let mut defaults = Value::dict([("tools", Value::None), ("documents", Value::None)]);
        defaults.extend(Value::fields(tokens, Author::Template));
        let features = Features::probe(source, tokenizer, |sample| {
            let mut variables = defaults.clone();
            variables.extend(
                sample.as_object().into_iter().flat_map(|s| Value::fields(s, Author::Client)),
            );
            template.render(&variables)
        })?;
        Ok(Self { template, features, defaults })
    }
}
