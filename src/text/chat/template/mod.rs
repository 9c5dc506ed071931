//! Runs a chat template as transformers does: in Jinja2's immutable sandbox, on Python's values.
//!
//! A template must see the client's text as it is, yet only the template's own text may become a
//! control token. minijinja's evaluator cannot give both: a mark inside a string changes what `split`,
//! `in` and `length` find, and a string type of our own does not survive its `+`, `~`, slices or macros.
//! So minijinja only parses. Its tree is compiled here into closures, in which every string is a
//! [`Text`], which knows who wrote each part of it.

mod expressions;
mod filters;
mod format;
mod functions;
mod lists;
mod methods;
mod operators;
mod predicates;
mod print;
mod scope;
mod statements;
mod syntax;
mod text;
mod value;

use std::fmt;

#[cfg(test)]
pub use self::functions::strftime;
use self::{scope::Context, statements::Statement};
pub use self::{
    text::{Author, Text},
    value::{Dict, Value},
};

pub struct Template(Statement);

#[derive(Clone, Debug)]
pub struct Error {
    message: String,
    line: Option<u16>,
    pub fault: Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The template refused this input, or missed something that other input may have.
    Input,
    Template,
    /// It came to a function, filter, test, method or tag that does not exist here.
    Unsupported,
}

type Result<T, E = Error> = std::result::Result<T, E>;

impl Template {
    pub fn compile(source: &str) -> Result<Self> {
        syntax::parse(source, statements::statement).map(Self)
    }

    pub fn render(&self, variables: &Dict) -> Result<Text> {
        let mut text = Text::default();
        self.0(&mut Context::new(variables), &mut text)?;
        Ok(text)
    }
}

impl Error {
    fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), line: None, fault: Fault::Template }
    }

    fn of_input(message: impl fmt::Display) -> Self {
        Self { fault: Fault::Input, ..Self::new(message) }
    }

    fn unsupported(message: impl fmt::Display) -> Self {
        Self { fault: Fault::Unsupported, ..Self::new(message) }
    }

    fn blaming_input(self, is_to_blame: bool) -> Self {
        if is_to_blame { Self { fault: Fault::Input, ..self } } else { self }
    }

    /// The innermost line is kept.
    fn at(self, line: u16) -> Self {
        Self { line: self.line.or(Some(line)), ..self }
    }
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        let message = format!("{}: {}", error.kind(), error.detail().unwrap_or_default());
        Self { line: error.line().map(|line| line as u16), ..Self::new(message) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)?;
        self.line.map_or(Ok(()), |line| write!(f, " (line {line} of the chat template)"))
    }
}

impl std::error::Error for Error {}
