//! The text of a message, from the parts that any dialect may give it.

use serde_json::Value;

use crate::api::{error::ApiError, field::Field};

/// The text of a message's content: a string, or parts, which are joined by blank lines.
pub fn content_text(content: &Field) -> Result<String, ApiError> {
    join_parts(content, |part| Err(unsupported_part(part)))
}

/// The text of a tool's result. An agent cannot take a result back, and refusing an image in one
/// would end its conversation for good, so the model is told about it instead.
pub fn result_text(content: &Field) -> Result<String, ApiError> {
    if content.value.is_object() && content.value["type"].is_null() {
        return Ok(content.value.to_string());
    }
    join_parts(content, |_| {
        Ok("[A part that is not text was left out: this model reads only text.]")
    })
}

pub fn unsupported_part(part: &Field) -> ApiError {
    part.get("type").invalid("must be `text`: this model reads nothing else")
}

/// What stands for a part that is not text.
type Other = fn(&Field) -> Result<&'static str, ApiError>;

fn join_parts(content: &Field, other: Other) -> Result<String, ApiError> {
    let parts = content.one_or_many(usize::MAX)?;
    let parts = parts.iter().map(|part| part_text(part, other));
    Ok(parts.collect::<Result<Vec<_>, _>>()?.join("\n\n"))
}

fn part_text(part: &Field, other: Other) -> Result<String, ApiError> {
    let text = match part.kind()?.as_deref() {
        None if part.value.is_object() => part.get("text").required_text()?,
        None => part.required_text()?,
        Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
            part.get("text").text()?.unwrap_or_default()
        }
        Some("refusal") => part.get("refusal").required_text()?,
        // The result of a search for tools, all of which the model has been shown.
        Some("tool_reference") => part.first_of(&["tool_name", "name"]).required_text()?,
        Some("search_result") => {
            return titled(part, "source", &join_parts(&part.get("content"), other)?);
        }
        Some("document") => {
            let source = part.get("source");
            let text = match source.kind()?.as_deref() {
                Some("text") => source.get("data").required_text()?.into(),
                Some("content") => join_parts(&source.get("content"), other)?,
                _ => other(part)?.into(),
            };
            return titled(part, "context", &text);
        }
        Some(_) => other(part)?,
    };
    Ok(text.into())
}

/// `text` after the title of one of Anthropic's blocks, and its field that says what it is `about`.
fn titled(block: &Field, about: &str, text: &str) -> Result<String, ApiError> {
    let mut whole = block.get("title").text()?.unwrap_or_default().to_owned();
    append_block(&mut whole, block.get(about).text()?.unwrap_or_default());
    append_block(&mut whole, text);
    Ok(whole)
}

/// A past call's arguments, which some clients resend as an object instead of its text.
pub fn arguments_text(arguments: &Field) -> String {
    match arguments.value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Adds a block to a turn's text, after a blank line if it is not the first.
pub fn append_block(text: &mut String, block: &str) {
    if !text.is_empty() && !block.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(block);
}
