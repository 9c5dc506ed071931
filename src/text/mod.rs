//! Between text and tokens: the tokenizer, chat formats, grammars and the parsing of output.
//!
//! [`ModelText`] gathers them for one checkpoint. It needs the checkpoint's small files only.

pub mod chat;
#[cfg(any(test, fuzzing))]
pub mod fixtures;
pub mod grammar;
mod model_text;
pub mod output;
pub mod tokenizer;

pub use model_text::{ModelText, SamplingDefaults};

/// The ids of the control tokens that structure a model's replies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Markup {
    pub end_think: Option<u32>,
    pub calls: Option<CallMarkup>,
}

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug)]
pub enum CallMarkup {
    /// DeepSeek-V4's tags, each of which holds this token.
    Dsml(u32),
    /// Hermes's and Qwen2.5's JSON object, between these two tokens.
    Hermes { open: u32, close: u32 },
}

impl CallMarkup {
    /// The first control token of a call.
    fn opener(self) -> u32 {
        match self {
            Self::Dsml(token) | Self::Hermes { open: token, .. } => token,
        }
    }
}

/// The spellings of the tokens of [`Markup`], and of the one that begins reasoning.
const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
const DSML: &str = "｜DSML｜";
const OPEN_CALL: &str = "<tool_call>";
const CLOSE_CALL: &str = "</tool_call>";
