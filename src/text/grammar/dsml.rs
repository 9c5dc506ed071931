//! The grammar of DeepSeek-V4's tool calls, from the tools' JSON schemas.
//!
//! ```text
//! <｜DSML｜tool_calls>
//! <｜DSML｜invoke name="find">
//! <｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>
//! <｜DSML｜parameter name="days" string="false">[1, 2]</｜DSML｜parameter>
//! </｜DSML｜invoke>
//! </｜DSML｜tool_calls>
//! ```
//!
//! `｜DSML｜` is one token, which no pattern matches, so it ends a raw string without any escaping.
//! Parameters come in any order, each at most once: forcing the schema's order would make the model
//! skip the ones that it meant to write later.

use std::{collections::HashSet, sync::LazyLock};

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::{
    Compiles, InputGrammar, Tool, json_rule, limits, literal,
    schema::{MAX_UNORDERED, resolve, self_contained},
};

/// How many branches of one parameter's unions are searched for string types.
const MAX_BRANCHES: usize = 64;

/// Any text. The `</` of the closing tag is part of it.
const FREE_TEXT: &str = "/(?s:.*)/";

static ANY_STRING: LazyLock<Value> = LazyLock::new(|| json!({"type": "string"}));

/// Rules that define `calls` over `tool`: a block from its first `｜DSML｜` on.
pub fn block_rules(dsml: u32, parallel: bool) -> String {
    let mark = format!("<[{dsml}]>");
    format!(
        "calls: {mark} \"tool_calls>\\n\" invoke{} \"</\" {mark} \"tool_calls>\"\n\
         invoke: \"<\" {mark} tool /\\n?<\\// {mark} \"invoke>\\n\"\n",
        if parallel { "+" } else { "" },
    )
}

/// Rules that define `id` as a call of `tool`, without its closing tag. With `compiles`, a parameter
/// whose own rules fail that test may hold any string if it is a string, or else anything.
pub fn tool_rules(
    tool: &Tool,
    id: &str,
    dsml: u32,
    compiles: Option<Compiles>,
) -> Result<String, String> {
    let (root, mark) = (&tool.definition["parameters"], &format!("<[{dsml}]>"));
    ToolRules { tool, root, id, mark, compiles }.write()
}

struct ToolRules<'a> {
    tool: &'a Tool,
    /// The schema of the arguments.
    root: &'a Value,
    /// The tool's rule, and the prefix of those under it.
    id: &'a str,
    mark: &'a str,
    compiles: Option<Compiles<'a>>,
}

impl<'a> ToolRules<'a> {
    fn write(&self) -> Result<String, String> {
        let (id, mut rules) = (self.id, String::new());
        let schema = resolve(self.root, self.root);
        let is_union = ["anyOf", "oneOf", "allOf"].iter().any(|key| !schema[key].is_null());
        if is_union && self.tool.strict {
            return Err("the arguments must be one object, not a union".into());
        }
        let required =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let declared = schema["properties"].as_object().into_iter().flatten();
        let declared =
            declared.filter(|(_, schema)| **schema != false).map(|(name, _)| name.as_str());
        let mut seen = HashSet::new();
        let mut names: Vec<_> = required.filter(|name| seen.insert(*name)).collect();
        let required = names.len();
        names.extend(declared.filter(|name| seen.insert(*name)));
        if names.iter().any(|name| name.contains('"')) {
            return Err("the model's format cannot write a parameter's name with a `\"`".into());
        }

        let head = literal(&format!("invoke name=\"{}\">\n", self.tool.name));
        for (index, name) in names.iter().enumerate() {
            let schema = &schema["properties"][name];
            rules += &self.parameter(&format!("{id}p{index}"), &literal(name), schema);
            limits::check_rules(&rules)?;
        }
        let extra = &schema["additionalProperties"];
        let takes_extras = match extra {
            Value::Null => is_union || (schema["properties"].is_null() && schema.is_object()),
            other => *other != false,
        };
        if takes_extras {
            let others: String =
                names.iter().map(|name| format!(" & ~{}", literal(name))).collect();
            let name = format!("(/[^\"<>\\n]{{1,64}}/{others})");
            rules += &self.parameter(&format!("{id}extra"), &name, extra);
        }
        Ok(rules + &self.sequence(&head, names.len(), required, takes_extras))
    }

    /// The tool's rule: `head`, then its parameters, of which the first `required` must come.
    fn sequence(&self, head: &str, count: usize, required: usize, takes_extras: bool) -> String {
        let id = self.id;
        if count == 0 || count > MAX_UNORDERED {
            let extras = if takes_extras { format!("{id}extra*") } else { String::new() };
            let each = |index| format!("{id}p{index}{} ", if index < required { "" } else { "?" });
            return format!("{id}: {head} {}{extras}\n", (0..count).map(each).collect::<String>());
        }
        let done =
            if required > 0 { format!("%if is_ones([0:{required}])") } else { String::new() };
        let mut rules = format!("{id}: {head} {id}rest::0x0\n{id}rest::_ : \"\" {done}\n");
        if takes_extras {
            rules += &format!("  | {id}extra {id}rest::_\n");
        }
        for index in 0..count {
            rules +=
                &format!("  | {id}p{index} {id}rest::set_bit({index}) %if bit_clear({index})\n");
        }
        rules
    }

    /// Rules that define `id` as one parameter element. `name` is a terminal.
    fn parameter(&self, id: &str, name: &str, schema: &'a Value) -> String {
        let value_id = format!("{id}value");
        let mut value = match &self.tool.input {
            Some(grammar) => input_rules(&value_id, grammar),
            None => self.value(&value_id, schema),
        };
        if self.compiles.is_some_and(|compiles| !compiles(&format!("start: {value_id}\n{value}"))) {
            let loose = if schema["type"] == "string" { &ANY_STRING } else { &Value::Null };
            value = self.value(&value_id, loose);
        }
        let (mark, tag) = (self.mark, id.to_uppercase());
        format!(
            "{id}: \"<\" {mark} {tag} {id}value {mark} \"parameter>\\n\"\n\
             {tag}: \"parameter name=\\\"\" {name} \"\\\" string=\\\"\"\n{value}"
        )
    }

    /// Rules that define `id` as the rest of the opening tag, the value, and `</`.
    fn value(&self, id: &str, schema: &'a Value) -> String {
        let (mut forms, mut rules) = (Vec::new(), String::new());
        let (mut strings, mut budget) = (Vec::new(), MAX_BRANCHES);
        let only_strings = self.string_forms(schema, &mut strings, &mut budget);
        if !strings.is_empty() {
            let terminal = id.to_uppercase();
            forms.push(format!("\"true\\\">\" {terminal}"));
            rules += &format!("{terminal}: {}\n", strings.join(" | "));
        }
        if !only_strings {
            forms.push(format!("\"false\\\">\" {id}json \"</\""));
            rules += &format!("{id}json: {}\n", self.json(schema));
        }
        format!("{id}: {}\n{rules}", forms.join(" | "))
    }

    /// Adds a terminal for each kind of raw string that `schema` allows, and says whether those are
    /// all that it allows. A string that is hard to describe raw can still be written as JSON.
    fn string_forms(&self, schema: &'a Value, forms: &mut Vec<String>, budget: &mut usize) -> bool {
        let schema = resolve(self.root, schema);
        let listed = schema.get("const").map(std::slice::from_ref);
        if let Some(values) = listed.or(schema["enum"].as_array().map(Vec::as_slice)) {
            let strings = values.iter().filter_map(Value::as_str);
            forms.extend(strings.map(|text| literal(&format!("{text}</"))));
            return !values.is_empty() && values.iter().all(Value::is_string);
        }
        let single = schema["allOf"].as_array().filter(|parts| parts.len() == 1);
        if let Some(branches) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(single)
        {
            let Some(left) = budget.checked_sub(branches.len()) else { return false };
            *budget = left;
            let mut only_strings = !branches.is_empty();
            for branch in branches {
                only_strings &= self.string_forms(branch, forms, budget);
            }
            return only_strings;
        }
        // llguidance has the patterns of formats only for JSON.
        if self.tool.strict && schema["format"].is_string() {
            return false;
        }
        let allows_strings = match &schema["type"] {
            Value::Array(types) => types.iter().any(|name| name == "string"),
            Value::Null => ["allOf", "$ref", "not"].iter().all(|key| schema[key].is_null()),
            name => name == "string",
        };
        if allows_strings {
            forms.push(raw_string(schema));
        }
        schema["type"] == "string"
    }

    /// The JSON rule for `schema`, which is a part of the tool's.
    fn json(&self, schema: &Value) -> String {
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ?",
            "key_separator": ": ?",
            "coerce_one_of": true,
            "lenient": !self.tool.strict,
        });
        if schema.is_null() {
            return json_rule(&json!({}), options);
        }
        json_rule(&self_contained(schema, self.root), options)
    }
}

/// A terminal for a raw string within the schema's length and pattern, and the `</` after it.
fn raw_string(schema: &Value) -> String {
    let (min, max) = (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
    let length =
        format!("/(?s:.{{{min},{}}})/", max.map(|max| max.to_string()).unwrap_or_default());
    match schema["pattern"].as_str() {
        Some(pattern) => {
            // A schema's pattern may match anywhere, unless it is anchored.
            let (before, pattern) =
                pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |p| ("", p));
            let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
            let (pattern, after) = anchored.map_or((pattern, "(?s:.*)"), |p| (p, ""));
            format!("(/{before}(?:{}){after}/ & {length}) \"</\"", regex_to_lark(pattern, "dw"))
        }
        None if min == 0 && max.is_none() => FREE_TEXT.into(),
        None => format!("{length} \"</\""),
    }
}

/// Rules that define `id` as the rest of the opening tag, a text that follows `grammar`, and `</`.
fn input_rules(id: &str, grammar: &InputGrammar) -> String {
    let terminal = id.to_uppercase();
    match grammar {
        InputGrammar::Regex(regex) => {
            let regex = regex_to_lark(regex, "dw");
            format!("{id}: \"true\\\">\" {terminal}\n{terminal}: /(?:{regex})/ \"</\"\n")
        }
        // Terminals are greedy, so the grammar's last one may already have taken the `</`.
        InputGrammar::Lark(rules) => {
            format!("{id}: \"true\\\">\" {id}text \"</\"?\n{id}text: %lark {{\n{rules}\n}}\n")
        }
    }
}
