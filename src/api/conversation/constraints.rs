//! The fields in which SGLang, vLLM and llama.cpp take a format, beside OpenAI's `response_format`.

use crate::api::{error::ApiError, field::Field};

/// What a field holds.
#[derive(Clone, Copy)]
pub enum Constraint {
    Schema,
    AnyObject,
    Regex,
    Choices,
    Ebnf,
}

const FLAT: &[(&str, Constraint)] = &[
    ("json_schema", Constraint::Schema),
    ("regex", Constraint::Regex),
    ("ebnf", Constraint::Ebnf),
    ("grammar", Constraint::Ebnf),
    ("guided_json", Constraint::Schema),
    ("guided_regex", Constraint::Regex),
    ("guided_choice", Constraint::Choices),
    ("guided_grammar", Constraint::Ebnf),
];

/// The fields of vLLM's `structured_outputs`.
const NESTED: &[(&str, Constraint)] = &[
    ("json", Constraint::Schema),
    ("json_object", Constraint::AnyObject),
    ("regex", Constraint::Regex),
    ("choice", Constraint::Choices),
    ("grammar", Constraint::Ebnf),
];

const NESTED_UNSUPPORTED: &[&str] = &[
    "structural_tag",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
];

/// Those of `fields` that ask for a format.
pub fn given<'a>(fields: &Field<'a>) -> Result<Vec<(Constraint, Field<'a>)>, ApiError> {
    let nested = fields.get("structured_outputs");
    nested.object()?;
    nested.refuse(NESTED_UNSUPPORTED)?;
    let flat = FLAT.iter().map(|&(name, holds)| (holds, fields.get(name)));
    let all = flat.chain(NESTED.iter().map(|&(name, holds)| (holds, nested.get(name))));
    let asks = |Field { value, .. }: &Field| {
        let is_empty = **value == "" || value.as_array().is_some_and(Vec::is_empty);
        !value.is_null() && **value != false && !is_empty
    };
    Ok(all.filter(|(_, field)| asks(field)).collect())
}

/// A regular expression for exactly the strings in `choices`.
pub fn any_of(choices: &Field) -> Result<String, ApiError> {
    let literal = |choice: Field| {
        let spell = |c: char| format!("\\x{{{:x}}}", u32::from(c));
        Ok(choice.required_text()?.chars().map(spell).collect::<String>())
    };
    Ok(choices.items()?.map(literal).collect::<Result<Vec<_>, ApiError>>()?.join("|"))
}
