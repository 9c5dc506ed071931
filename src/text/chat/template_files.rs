//! Finds a tokenizer's chat templates and special tokens where transformers does.

use std::path::Path;

use anyhow::Context;
use serde_json::{Map, Value};

use crate::model::{files, json};

const DEFAULT: (&str, &str) = ("default", "chat_template.jinja");
const TOOL_USE: (&str, &str) = ("tool_use", "additional_chat_templates/tool_use.jinja");

pub struct Source {
    pub text: String,
    /// For an error.
    pub place: String,
}

impl Source {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let place = path.display().to_string();
        let text = files::read_to_string(path).with_context(|| format!("cannot load {place}"))?;
        Ok(Self { text, place })
    }
}

/// The default template and the one for tools, from their files or else from `settings`, which is the
/// folder's `tokenizer_config.json`.
pub fn sources(dir: &Path, settings: &Value) -> anyhow::Result<[Option<Source>; 2]> {
    let paths =
        [DEFAULT, TOOL_USE].map(|(_, file)| Some(dir.join(file)).filter(|p| files::exists(p)));
    if paths.iter().any(Option::is_some) {
        let [default, tool_use] = paths.map(|path| path.as_deref().map(Source::read).transpose());
        return Ok([default?, tool_use?]);
    }
    Ok([DEFAULT, TOOL_USE].map(|(name, _)| {
        let text = match &settings["chat_template"] {
            Value::Array(named) => &named.iter().find(|one| one["name"] == name)?["template"],
            Value::Object(named) => named.get(name)?,
            only => Some(only).filter(|_| name == DEFAULT.0)?,
        };
        let place = format!("the {name} chat template in {}", dir.display());
        Some(Source { text: text.as_str()?.into(), place })
    }))
}

/// The spellings of `bos_token` and the like.
pub fn special_tokens(dir: &Path, settings: &Value) -> anyhow::Result<Map<String, Value>> {
    let older = dir.join("special_tokens_map.json");
    let is_older = settings["added_tokens_decoder"].is_null() && files::exists(&older);
    let older = if is_older { json::read(&older)? } else { Value::Null };
    let mut tokens = Map::new();
    for file in [settings, &older] {
        let named =
            file.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        for (name, token) in
            named.chain(file["extra_special_tokens"].as_object().into_iter().flatten())
        {
            let spelling = token.as_str().or_else(|| token["content"].as_str());
            tokens.extend(spelling.map(|spelling| (name.clone(), spelling.into())));
        }
    }
    Ok(tokens)
}
