//! Between text and tokens: the tokenizer, chat formats, grammars and the parsing of output.
//!
//! [`ModelText`] gathers them for one checkpoint. It needs the checkpoint's small files only.

pub mod chat;
#[cfg(test)]
pub mod fixtures;
pub mod grammar;
mod model_text;
pub mod output;
pub mod tokenizer;

pub use model_text::{ModelText, SamplingDefaults};

/// The ids of the control tokens that structure a DeepSeek-V4 reply.
#[derive(Clone, Copy, Debug)]
pub struct Markup {
    pub end_think: u32,
    /// The marker inside every tag of a tool call.
    pub dsml: u32,
}

/// The spellings of the tokens of [`Markup`].
const END_THINK: &str = "</think>";
const DSML: &str = "｜DSML｜";
