//! Runs a chat template as transformers does: in Jinja2's immutable sandbox, on Python's values.
//!
//! A template must see the client's text as it is, yet only the template's own text may become a
//! control token. So every string is a [`Text`], which knows who wrote each part of it. minijinja's
//! strings cannot carry that, so it only parses, and its tree is compiled here into closures. A name
//! that does not resolve then fails when the template is loaded, whichever branch it is in.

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

use std::{collections::HashSet, fmt};

#[cfg(test)]
pub use self::functions::strftime;
use self::{scope::Context, statements::Statement};
pub use self::{
    text::{Author, Text},
    value::{Dict, Value},
};

pub struct Template(Statement);

#[derive(Debug)]
pub struct Error {
    message: String,
    line: Option<u16>,
    /// The template refused this input, or missed something that other input may have.
    pub blames_input: bool,
}

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Default)]
struct Compiler {
    /// The functions and methods that are called but not built in, each with the error for that.
    unknown: Vec<(Callee, Error)>,
    /// Those that the template defines, or tests for with `is defined`.
    provided: HashSet<Callee>,
}

#[derive(PartialEq, Eq, Hash)]
enum Callee {
    Function(String),
    Method(String),
}

impl Template {
    pub fn compile(source: &str) -> Result<Self> {
        let mut compiler = Compiler::default();
        let body = syntax::parse(source, |template| compiler.statement(template))?;
        match compiler.unknown.into_iter().find(|(callee, _)| !compiler.provided.contains(callee)) {
            Some((_, error)) => Err(error),
            None => Ok(Self(body)),
        }
    }

    pub fn render(&self, variables: &Dict) -> Result<Text> {
        let mut text = Text::default();
        self.0(&mut Context::new(variables), &mut text)?;
        Ok(text)
    }
}

impl Error {
    fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), line: None, blames_input: false }
    }

    fn of_input(message: impl fmt::Display) -> Self {
        Self { blames_input: true, ..Self::new(message) }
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
