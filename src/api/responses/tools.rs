//! Shows the Responses API's kinds of tool to the model as plain functions, and maps calls back.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{
    api::{
        conversation::{Conversation, tool_definition},
        error::ApiError,
        field::Field,
    },
    text::grammar::InputGrammar,
};

/// How the arguments of a call to a custom tool begin. Its free text is the one parameter.
const INPUT_START: &str = "{\"input\": \"";

/// The tools as the client knows them, by the names that the model uses.
pub type Tools = HashMap<String, ClientTool>;

pub struct ClientTool {
    pub name: String,
    pub namespace: Option<String>,
    /// It takes free text instead of JSON.
    pub custom: bool,
}

/// Adds a tool, or those of a namespace.
pub fn read(
    tool: &Field,
    conversation: &mut Conversation,
    tools: &mut Tools,
) -> Result<(), ApiError> {
    if !tool.get("type").is("namespace") {
        tools.extend(read_tool(tool, None, conversation)?);
        return Ok(());
    }
    let namespace = tool.get("name").required_text()?;
    for member in tool.get("tools").items()? {
        tools.extend(read_tool(&member, Some(namespace), conversation)?);
    }
    Ok(())
}

fn read_tool(
    tool: &Field,
    namespace: Option<&str>,
    conversation: &mut Conversation,
) -> Result<Option<(String, ClientTool)>, ApiError> {
    let custom = match tool.get("type").required_text()?.to_ascii_lowercase().as_str() {
        "function" => false,
        "custom" => true,
        // Codex offers hosted tools such as web search to every provider.
        _ => return Ok(None),
    };
    let (name, description) = (tool.get("name").required_text()?, tool.get("description").text()?);
    let flat_name = flat_name(namespace, name);
    let input = custom.then(|| read_grammar(&tool.get("format"))).transpose()?;
    let parameters = if let Some(input) = &input {
        &custom_parameters(input)
    } else {
        tool.get("parameters").value
    };
    conversation.add_tool(tool, tool_definition(&flat_name, description, parameters), input)?;
    Ok(Some((
        flat_name,
        ClientTool { name: name.into(), namespace: namespace.map(Into::into), custom },
    )))
}

fn read_grammar(format: &Field) -> Result<InputGrammar, ApiError> {
    if format.get("type").word(&[("text", false), ("grammar", true)])? != Some(true) {
        return Ok(InputGrammar::Free);
    }
    let is_lark = format.get("syntax").required_word(&[("lark", true), ("regex", false)])?;
    let source = format.get("definition").required_text()?.into();
    Ok(if is_lark { InputGrammar::Lark(source) } else { InputGrammar::Regex(source) })
}

fn custom_parameters(grammar: &InputGrammar) -> Value {
    let description = match grammar {
        InputGrammar::Lark(rules) => format!("Text that follows this lark grammar:\n{rules}"),
        InputGrammar::Regex(regex) => format!("Text that matches this regex:\n{regex}"),
        InputGrammar::Free => "The tool's input, as free text.".into(),
    };
    let input = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {"input": input}, "required": ["input"]})
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

/// The model's name for the tool that `tool_choice`, or a change to the tools, mentions.
pub fn called_name(mention: &Field) -> Result<String, ApiError> {
    Ok(flat_name(mention.get("namespace").text()?, mention.get("name").required_text()?))
}

/// The part of a custom tool's input that `arguments[from..]` adds. The parser never splits an
/// escape, so any addition is the inside of a JSON string, up to a quote that ends the input.
pub fn custom_input(arguments: &str, from: usize) -> String {
    let added = arguments.get(from.max(INPUT_START.len())..).unwrap_or_default();
    let before = arguments[..from].strip_suffix('"').filter(|_| from > INPUT_START.len());
    let is_escape =
        |text: &str| text.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1;
    if before.is_some_and(|before| !is_escape(before)) {
        return String::new();
    }
    let quoted = format!("\"{added}\"");
    let first = serde_json::Deserializer::from_str(&quoted).into_iter().next();
    first.and_then(Result::ok).unwrap_or_default()
}
