//! A tool, and what a call's arguments are held to in any markup.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{
    limits::TOO_COMPLEX,
    terms::{Term, Terms},
};

/// The one parameter of a tool that takes text.
pub const INPUT: &str = "input";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    /// What the model is shown: `name`, `description` and `parameters`, a JSON schema.
    pub definition: Value,
    /// The schema is enforced in full, or is an error. Otherwise only the parameters' names are.
    pub strict: bool,
    /// What the text must follow, for a tool whose one parameter is text.
    pub input: Option<InputGrammar>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum InputGrammar {
    Free,
    Regex(String),
    Lark(String),
}

impl Tool {
    /// The schema to enforce. A model is trained on its tools' schemas, and a value of its own that
    /// breaks one earns an error that it can act on. One that a grammar has bent into shape does not.
    pub(super) fn enforced_schema(&self) -> Cow<'_, Value> {
        let schema = &self.definition["parameters"];
        let is_closed =
            schema["additionalProperties"] == false && schema["patternProperties"].is_null();
        Cow::Owned(match schema {
            Value::Null => json!({"additionalProperties": false}),
            _ if self.strict => return Cow::Borrowed(schema),
            _ if is_closed => {
                let names = schema["properties"].as_object().into_iter().flatten();
                let names = names.map(|(name, _)| (name.clone(), Value::Bool(true)));
                json!({"properties": names.collect::<Value>(), "additionalProperties": false})
            }
            _ => json!({}),
        })
    }

    /// The texts that the input may be, where a Lark grammar cannot be used.
    pub(super) fn input_term(&self, terms: &mut Terms) -> Result<Term, String> {
        let term = match &self.input {
            Some(InputGrammar::Regex(regex)) => whole_matches(regex, terms),
            Some(InputGrammar::Lark(_)) => Err("its Lark grammar cannot be used".into()),
            _ => Ok(Term::ANY),
        };
        if self.strict { term } else { term.or(Ok(Term::ANY)) }
    }
}

/// The texts that match `regex`, of which there must be some.
pub fn whole_matches(regex: &str, terms: &mut Terms) -> Result<Term, String> {
    let term = terms.matching(regex)?;
    match terms.is_empty(term) {
        Some(false) => Ok(term),
        Some(true) => Err("it matches no text".into()),
        None => Err(TOO_COMPLEX.into()),
    }
}
