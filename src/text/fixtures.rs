//! The tokenizers that tests use.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use super::{
    ModelText,
    tokenizer::{Source, Tokenizer},
};

pub fn tiny_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/tiny-v4")
}

/// The text side of the tiny V4 checkpoint. Most of its tokens are single bytes.
pub fn tiny() -> &'static ModelText {
    static TEXT: LazyLock<ModelText> =
        LazyLock::new(|| ModelText::load(&tiny_dir(), &tiny_dir(), None).unwrap());
    &TEXT
}

/// A folder of DeepSeek's files, which lie beside the repository because they are not ours.
pub fn shared(name: &str) -> Option<PathBuf> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data").join(name);
    if dir.exists() { Some(dir) } else { crate::testing::lacking(dir.display()) }
}

/// The text side of the real DeepSeek-V4-Flash.
pub fn flash() -> Option<&'static ModelText> {
    static TEXT: LazyLock<Option<ModelText>> = LazyLock::new(|| {
        shared("deepseek-v4-flash").map(|dir| ModelText::load(&dir, &dir, None).unwrap())
    });
    TEXT.as_ref()
}

/// The tokens of `text`, in which the spelling of a control token is that token.
pub fn tokens(tokenizer: &Arc<Tokenizer>, text: &str) -> Vec<u32> {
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
