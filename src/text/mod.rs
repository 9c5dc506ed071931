//! Between text and tokens: the tokenizer, chat formats, grammars and the parsing of output.

pub mod grammar;
pub mod tokenizer;
