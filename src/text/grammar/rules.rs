//! Collects the text of a grammar, in llguidance's Lark dialect.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    limits::{Fuel, TOO_COMPLEX},
    terms::{Node, Term, Terms, class_regex},
};

/// llguidance numbers its symbols in 16 bits, and makes a few for each rule.
const MAX_RULES: usize = 16 << 10;
const MAX_BYTES: usize = 4 << 20;

/// A longer text gets a name, since a grammar may mention it thousands of times.
const MAX_INLINED_BYTES: usize = 64;

pub struct Rules {
    pub terms: Terms,
    text: String,
    names: HashSet<String>,
    lexemes: Vec<Term>,
}

impl Rules {
    pub fn new(fuel: Fuel) -> Self {
        let terms = Terms::new(fuel);
        Self { terms, text: String::new(), names: HashSet::new(), lexemes: Vec::new() }
    }

    pub fn is_defined(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn define(&mut self, name: &str, alternatives: &[String]) {
        let rule = format!("{name}: {}\n", alternatives.join(" | "));
        self.terms.fuel.spend(rule.len());
        self.names.insert(name.into());
        self.text += &rule;
    }

    /// How a rule mentions `term`. The lexer takes the longest match among those that may come.
    pub fn lexeme(&mut self, term: Term) -> String {
        self.lexemes.push(term);
        self.mention(term)
    }

    fn mention(&self, term: Term) -> String {
        self.inlined(term).unwrap_or_else(|| format!("T{}", term.0))
    }

    fn inlined(&self, term: Term) -> Option<String> {
        match &*self.terms.node(term) {
            Node::Listed(words) if words.len() == 1 => words
                .first()
                .filter(|word| word.len() <= MAX_INLINED_BYTES)
                .map(|word| literal(word)),
            _ => None,
        }
    }

    /// Fails if what has been written so far is too much.
    pub fn check(&self) -> Result<(), String> {
        if self.names.len() > MAX_RULES || self.text.len() > MAX_BYTES {
            return Err(format!("{TOO_COMPLEX} (its rules are too large)"));
        }
        self.terms.fuel.check()
    }

    /// The rules, and then the terminals that they lead to.
    pub fn finish(mut self) -> Result<String, String> {
        for term in self.terms.with_parts(&self.lexemes) {
            if self.inlined(term).is_none() {
                self.text += &format!("T{}: {}\n", term.0, self.terminal(term));
            }
        }
        self.check()?;
        Ok(self.text)
    }

    fn terminal(&self, term: Term) -> String {
        let joined = |parts: &[Term], between| {
            parts.iter().map(|&part| self.mention(part)).collect::<Vec<_>>().join(between)
        };
        match &*self.terms.node(term) {
            _ if term == Term::NOTHING => "/[a&&b]/".into(),
            Node::Listed(words) => words.iter().map(|w| literal(w)).collect::<Vec<_>>().join("|"),
            Node::Class(ranges) => format!("/{}/", class_regex(ranges)),
            Node::Regex(regex) => format!("/{regex}/"),
            Node::Sequence(parts) => joined(parts, " "),
            Node::Either(parts) => joined(parts, r#" "" | "#) + r#" """#,
            Node::All(parts, Term::NOTHING) => joined(parts, " & "),
            Node::All(parts, except) => {
                format!("{} & ~{}", joined(parts, " & "), self.mention(*except))
            }
            &Node::Repeat(part, min, max) => repeated(&self.mention(part), min, max),
            Node::Rule(_) => unreachable!("a lexeme is regular"),
        }
    }
}

/// Lark's string literals are JSON's, but for DEL.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub fn repeated(part: &str, min: u32, max: Option<u32>) -> String {
    match (min, max) {
        (_, Some(0)) => String::new(),
        (0, None) => format!("({part})*"),
        (_, None) => format!("({part}){{{min},}}"),
        (_, Some(max)) => format!("({part}){{{min},{max}}}"),
    }
}
