//! The tokenizers that tests and fuzz targets use.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use super::ModelText;
#[cfg(test)]
use super::tokenizer::{Source, Tokenizer};

pub fn tiny_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/tiny-v4")
}

/// The text side of the tiny V4 checkpoint. Most of its tokens are single bytes.
pub fn tiny() -> &'static ModelText {
    static TEXT: LazyLock<ModelText> =
        LazyLock::new(|| ModelText::load(&tiny_dir(), &tiny_dir(), None).unwrap());
    &TEXT
}

/// The tiny tokenizer with two tokens renamed, and a template that asks for Hermes-style calls.
pub fn load_hermes() -> ModelText {
    const TEMPLATE: &str = "\
        {% for tool in tools %}{{ tool | tojson }};{% endfor %}\
        {% for m in messages %}<｜User｜>{{ m.role }}:{{ m.content }}\
        {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
        {% endfor %}<｜Assistant｜>{% if opens_reasoning %}<think>\n{% endif %}";
    let tokenizer = std::fs::read_to_string(tiny_dir().join("tokenizer.json")).unwrap();
    let tokenizer = serde_json::from_str::<serde_json::Value>(&tokenizer).unwrap().to_string();
    let tokenizer = tokenizer
        .replace("<｜fim▁begin｜>", "<tool_call>")
        .replace("<｜fim▁end｜>", "</tool_call>");
    let dir = tempfile::tempdir().unwrap();
    let template = dir.path().join("chat_template.jinja");
    std::fs::write(dir.path().join("tokenizer.json"), tokenizer).unwrap();
    std::fs::write(&template, TEMPLATE).unwrap();
    ModelText::load(&tiny_dir(), dir.path(), Some(&template)).unwrap()
}

pub fn hermes() -> &'static ModelText {
    static TEXT: LazyLock<ModelText> = LazyLock::new(load_hermes);
    &TEXT
}

/// One Hermes-style call as the model writes it.
pub fn hermes_call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// A folder of DeepSeek's files, which lie beside the repository because they are not ours.
#[cfg(test)]
pub fn shared(name: &str) -> Option<PathBuf> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data").join(name);
    if dir.exists() { Some(dir) } else { crate::testing::lacking(dir.display()) }
}

/// The text side of the real DeepSeek-V4-Flash.
#[cfg(test)]
pub fn flash() -> Option<&'static ModelText> {
    static TEXT: LazyLock<Option<ModelText>> = LazyLock::new(|| {
        shared("deepseek-v4-flash").map(|dir| ModelText::load(&dir, &dir, None).unwrap())
    });
    TEXT.as_ref()
}

/// The tokens of `text`, in which the spelling of a control token is that token.
#[cfg(test)]
pub fn tokens(tokenizer: &std::sync::Arc<Tokenizer>, text: &str) -> Vec<u32> {
    tokenizer.encode(text, Source::Bare, usize::MAX).unwrap()
}

/// A parameter's name, whether it is written as a raw string, and its text.
pub type Parameter<'a> = (&'a str, bool, &'a str);

/// A block of tool calls as the model writes it.
pub fn dsml(calls: &[(&str, &[Parameter])]) -> String {
    let mut block = String::from("\n\n<｜DSML｜tool_calls>\n");
    for (tool, parameters) in calls {
        block += &format!("<｜DSML｜invoke name=\"{tool}\">\n");
        for (name, raw, text) in *parameters {
            block += &format!("<｜DSML｜parameter name=\"{name}\" string=\"{raw}\">");
            block += &format!("{text}</｜DSML｜parameter>\n");
        }
        block += "</｜DSML｜invoke>\n";
    }
    block + "</｜DSML｜tool_calls>"
}
