//! The grammar of tool calls that are written as JSON.
//!
//! ```text
//! <tool_call>
//! {"name": "find", "arguments": {"city": "Oslo"}}
//! </tool_call>
//!
//! <tool_call>[{"arguments": {"city": "Oslo"}, "name": "find"}]
//! ```

use super::{
    Tool,
    json::{Json, spaced, string},
    rules::{Rules, literal},
    schema::Graph,
    terms::Escapes,
    tool::INPUT,
};

/// Defines `calls` over `tool`, each between the tokens `open` and `close`.
pub fn define_hermes(open: u32, close: u32, parallel: bool, rules: &mut Rules) {
    let (gap, more) = (spaced(" ", rules), if parallel { r#"("\n"? call)*"# } else { "" });
    rules.define("calls", &[format!("call {more}")]);
    rules.define("call", &[format!("<[{open}]> {gap} tool {gap} <[{close}]>")]);
}

/// Defines `calls` over `tool`, as a list after `token` or one of `texts`.
pub fn define_list(token: Option<u32>, texts: &[&str], parallel: bool, rules: &mut Rules) {
    let token = token.map(|id| format!("<[{id}]>"));
    let openers: Vec<_> = texts.iter().map(|text| literal(text)).chain(token).collect();
    let [open, comma, close] = ["[ ", " , ", " ]"].map(|mark| spaced(mark, rules));
    let more = if parallel { format!("({comma} tool)*") } else { String::new() };
    // The parser reads a list after any whitespace, so a blank line must not end the constraint.
    let (openers, gap) = (openers.join(" | "), r"/[ \t\r\n]{1,40}/?");
    rules.define("calls", &[format!("({openers}) {gap} {open} tool {more} {close}")]);
}

/// Defines `id` as a call of `tool`. With `name_may_follow`, the arguments may come first.
pub fn define_tool(
    tool: &Tool,
    id: &str,
    name_may_follow: bool,
    rules: &mut Rules,
) -> Result<(), String> {
    let [open, comma, close, colon] = ["{ ", " , ", " }", " : "].map(|mark| spaced(mark, rules));
    let member = |key: &str, value: &str| format!("{} {colon} {value}", literal(&literal(key)));
    let arguments = if tool.input.is_some() {
        let text = tool.input_term(&mut rules.terms)?;
        format!("{open} {} {close}", member(INPUT, &string(text, Escapes::All, rules)))
    } else {
        let schema = tool.enforced_schema();
        let graph = &Graph::new(&schema, true, tool.strict, &mut rules.terms)?;
        // Tools that take any object share its rules.
        let id = if *schema == serde_json::json!({}) { "arguments" } else { id };
        Json { graph, id, strict: tool.strict }.define(rules)?
    };
    let name = rules.terms.text(&tool.name);
    let name = member("name", &string(name, Escapes::Usual, rules));
    let arguments = member("arguments", &arguments);
    let mut orders = vec![format!("{open} {name} {comma} {arguments} {close}")];
    orders.extend(name_may_follow.then(|| format!("{open} {arguments} {comma} {name} {close}")));
    rules.define(id, &orders);
    Ok(())
}
