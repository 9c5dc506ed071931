//! Reads the format that an answer must have, and makes a reply's grammar.

use std::time::Duration;

use serde_json::Value;

use super::constraints::{self, Constraint};
use crate::{
    api::{
        Service,
        error::{ApiError, Kind},
        field::Field,
    },
    request::Grammar,
    text::grammar::{Fault, Format, Reply},
};

/// For one schema, regular expression or grammar, and for one tool with its description.
const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// The format in `typed`, an object such as `response_format`, or in SGLang's `fields` for it.
pub fn read_format<'a>(
    typed: Option<&Field<'a>>,
    fields: &Field<'a>,
) -> Result<Option<(Format, Field<'a>)>, ApiError> {
    read(typed, false, fields)
}

/// For a dialect that has no `strict`, and promises that an answer is valid under its schema.
pub fn read_strict_format<'a>(
    typed: &Field<'a>,
    fields: &Field<'a>,
) -> Result<Option<(Format, Field<'a>)>, ApiError> {
    read(Some(typed), true, fields)
}

fn read<'a>(
    typed: Option<&Field<'a>>,
    is_strict: bool,
    fields: &Field<'a>,
) -> Result<Option<(Format, Field<'a>)>, ApiError> {
    let mut found = Vec::new();
    if let Some(typed) = typed
        && typed.object()?.is_some()
    {
        let kinds = [("text", None), ("json_object", Some(false)), ("json_schema", Some(true))];
        let nested = typed.get("json_schema");
        let holder = if nested.is_absent() { typed } else { &nested };
        let field = holder.get("schema");
        match typed.get("type").required_word(&kinds)? {
            None => {}
            Some(false) if field.is_absent() => found.push((Format::JsonObject, typed.clone())),
            // llama.cpp's clients send a schema with `json_object`.
            Some(_) => {
                let schema = schema(&field.clone().required()?)?;
                let is_strict =
                    is_strict || holder.get("strict").is_set()? || typed.get("strict").is_set()?;
                let format = if is_strict { Format::StrictJsonSchema } else { Format::JsonSchema };
                found.push((format(schema), field));
            }
        }
    }
    for (holds, field) in constraints::given(fields)? {
        let format = match holds {
            Constraint::Schema => Format::JsonSchema(schema(&field)?),
            Constraint::AnyObject => field.flag().map(|_| Format::JsonObject)?,
            Constraint::Regex => Format::Regex(field.required_text()?.into()),
            Constraint::Choices => Format::Regex(constraints::any_of(&field)?),
            Constraint::Ebnf => Format::Ebnf(field.required_text()?.into()),
        };
        found.push((format, field));
    }
    match &found[..] {
        [] => {}
        [(_, only)] => _ = checked_size(only)?,
        [(_, first), (_, second), ..] => {
            return Err(second.invalid(format!("cannot be used with `{}`", first.path)));
        }
    }
    Ok(found.pop())
}

/// A JSON schema, which SGLang's clients send inside a string.
fn schema(field: &Field) -> Result<Value, ApiError> {
    let schema = match field.value {
        Value::String(text) => serde_json::from_str(crate::bom::strip(text)).ok(),
        other => Some(other.clone()),
    };
    schema.filter(Value::is_object).ok_or_else(|| field.invalid("must be a JSON schema object"))
}

/// The grammar for a format that constrains raw text, outside any chat.
pub fn text_grammar(
    service: &Service,
    format: Option<(Format, Field)>,
) -> Result<Option<Grammar>, ApiError> {
    let Some((format, field)) = format else { return Ok(None) };
    let reply = Reply { format: Some(&format), ..Reply::default() };
    grammar(service, &reply, &field.path)
}

pub fn grammar(
    service: &Service,
    reply: &Reply,
    format_path: &str,
) -> Result<Option<Grammar>, ApiError> {
    reply.grammar(&service.text.grammars).map_err(|fault| {
        let (param, why) = match fault {
            Fault::Format(why) => (format_path, why),
            Fault::Tools(why) => ("tools", why),
            Fault::Busy => {
                let mut error = ApiError::new(
                    Kind::Unavailable,
                    "Too many grammars are waiting to be compiled.",
                );
                error.retry_after = Some(Duration::from_secs(1));
                return error;
            }
        };
        ApiError::invalid(param, format!("cannot be enforced: {why}"))
    })
}

/// The size of a schema, a grammar or a tool, as JSON.
pub fn checked_size(field: &Field) -> Result<usize, ApiError> {
    match field.value.to_string().len() {
        bytes @ ..=MAX_SCHEMA_BYTES => Ok(bytes),
        _ => Err(field.invalid(format!("exceeds {MAX_SCHEMA_BYTES} bytes"))),
    }
}
