//! The grammar of Hermes-style tool calls, from the tools' JSON schemas.
//!
//! ```text
//! <tool_call>
//! {"name": "find", "arguments": {"city": "Oslo"}}
//! </tool_call>
//! ```

use serde_json::{Map, Value, json};

use super::{Tool, json_rule, literal};

/// Rules that define `calls` over `tool`, from the first `<tool_call>` on.
pub fn block_rules(open: u32, close: u32, parallel: bool) -> String {
    let more = if parallel { r#"("\n" call)*"# } else { "" };
    format!("calls: call {more}\ncall: <[{open}]> tool \"}}\\n\" <[{close}]>\n")
}

/// Rules that define `id` as a call of `tool`, up to the end of its arguments. Unless `enforced`,
/// those may be any object.
pub fn tool_rules(tool: &Tool, id: &str, enforced: bool) -> String {
    let mut schema = match &tool.definition["parameters"] {
        Value::Object(schema) if enforced => schema.clone(),
        Value::Null => Map::from_iter([("additionalProperties".into(), false.into())]),
        _ => Map::new(),
    };
    schema.insert("type".into(), "object".into());
    // As in V4's calls, a schema that lists parameters has no others unless it says so.
    let is_composed =
        ["anyOf", "oneOf", "allOf", "$ref"].iter().any(|key| schema.contains_key(*key));
    if schema.contains_key("properties") && !is_composed {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    let options = json!({
        "whitespace_flexible": false,
        "item_separator": ", ",
        "key_separator": ": ",
        "coerce_one_of": true,
        "lenient": !tool.strict,
    });
    let head = literal(&format!("\n{{\"name\": {}, \"arguments\": ", Value::from(&*tool.name)));
    format!("{id}: {head} {id}json\n{id}json: {}\n", json_rule(&schema.into(), options))
}
