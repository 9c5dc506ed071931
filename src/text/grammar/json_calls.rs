//! The grammar of tool calls that are written as JSON, from the tools' JSON schemas.
//!
//! ```text
//! <tool_call>
//! {"name": "find", "arguments": {"city": "Oslo"}}
//! </tool_call>
//!
//! <tool_call>[{"arguments": {"city": "Oslo"}, "name": "find"}]
//! ```
//!
//! llguidance fixes the order of an object's keys, which would make the model skip the ones that it
//! meant to write later. Plain objects, and the arrays and unions that hold them, therefore get
//! rules of their own, in which keys come in any order. Everything else is left to llguidance.

use serde_json::{Value, json};

use super::{
    Compiles, Tool, json_rule, limits, literal,
    schema::{MAX_UNORDERED, resolve, self_contained},
};

/// Bounded, or a model that is unsure of the next key pads for ever.
const WHITESPACE: &str = r"[ ]|\n[ \t]{0,40}";

/// How many objects, arrays and unions of one tool get rules of their own. A schema may be recursive.
const MAX_EXPANDED: usize = 64;
const MAX_DEPTH: usize = 6;

/// The keywords that the rules written here would not enforce.
const LEFT_TO_LLGUIDANCE: &str = "$ref allOf anyOf oneOf not if enum const patternProperties \
    propertyNames minProperties maxProperties dependencies dependentRequired dependentSchemas \
    unevaluatedProperties prefixItems maxItems uniqueItems contains";

/// Optional whitespace. It is a lexeme of its own, as it is in llguidance's JSON: while arguments may
/// still belong to several tools, the longest lexeme would rule out those that divide the text differently.
fn gap() -> String {
    format!("/{WHITESPACE}/?")
}

/// Rules that define `calls` over `tool`, each between the tokens `open` and `close`.
pub fn hermes_rules(open: u32, close: u32, parallel: bool) -> String {
    let (gap, more) = (gap(), if parallel { r#"("\n"? call)*"# } else { "" });
    format!("calls: call {more}\ncall: <[{open}]> {gap} tool {gap} <[{close}]>\n")
}

/// Rules that define `calls` over `tool`, as a list after `token` or one of `texts`.
pub fn list_rules(token: Option<u32>, texts: &[&str], parallel: bool) -> String {
    let token = token.map(|id| format!("<[{id}]>"));
    let openers: Vec<_> = texts.iter().map(|text| literal(text)).chain(token).collect();
    let gap = gap();
    let more = if parallel { format!(r#"("," {gap} tool)*"#) } else { String::new() };
    // The parser reads a list after any whitespace, so a blank line must not end the constraint.
    format!(
        "calls: ({}) /[ \\t\\r\\n]{{1,40}}/? \"[\" {gap} tool {more} {gap} \"]\"\n",
        openers.join(" | ")
    )
}

/// Rules that define `id` as a call of `tool`. With `name_may_follow`, the arguments may come first.
/// With `compiles`, a value whose own rules fail that test keeps only its type.
pub fn tool_rules(
    tool: &Tool,
    id: &str,
    name_may_follow: bool,
    compiles: Option<Compiles>,
) -> Result<String, String> {
    let mut root = match &tool.definition["parameters"] {
        Value::Null => json!({"properties": {}}),
        schema => schema.clone(),
    };
    root["type"] = "object".into();
    // As in V4's calls, a schema that lists parameters has no others unless it says so.
    let is_composed = ["anyOf", "oneOf", "allOf", "$ref"].iter().any(|key| !root[key].is_null());
    if !root["properties"].is_null() && root["additionalProperties"].is_null() && !is_composed {
        root["additionalProperties"] = false.into();
    }
    let gap = gap();
    let name = format!("{} {}", key("name"), literal(&literal(&tool.name)));
    let arguments = format!("{} {id}args", key("arguments"));
    let mut members = format!("{name} \",\" {gap} {arguments}");
    if name_may_follow {
        members += &format!(" | {arguments} \",\" {gap} {name}");
    }
    let rules = format!("{id}: \"{{\" {gap} ({members}) {gap} \"}}\"\n");
    let mut writer = Writer { root: &root, strict: tool.strict, compiles, expanded: 0, rules };
    writer.value(&format!("{id}args"), &root, 0)?;
    Ok(writer.rules)
}

/// An object's key, up to its value.
fn key(name: &str) -> String {
    format!("{} \":\" {}", literal(&literal(name)), gap())
}

/// A schema that can have rules of its own.
enum Shape<'a> {
    /// The first `required` of the members must come.
    Object {
        members: Vec<(&'a str, &'a Value)>,
        required: usize,
    },
    Array {
        items: &'a Value,
        may_be_empty: bool,
    },
    Union(&'a [Value]),
}

struct Writer<'a> {
    /// The schema of the arguments.
    root: &'a Value,
    strict: bool,
    compiles: Option<Compiles<'a>>,
    expanded: usize,
    rules: String,
}

impl<'a> Writer<'a> {
    /// Adds rules that define `id` as a value of `schema`.
    fn value(&mut self, id: &str, schema: &'a Value, depth: usize) -> Result<(), String> {
        let has_room = self.expanded < MAX_EXPANDED && depth < MAX_DEPTH;
        let Some(shape) = has_room.then(|| self.shape(schema)).flatten() else {
            self.rules += &self.leaf(id, schema);
            return limits::check_rules(&self.rules);
        };
        self.expanded += 1;
        let (gap, parts) = (gap(), shape.parts());
        self.rules += &match shape {
            Shape::Object { members, required } => object_rules(id, &members, required),
            Shape::Array { may_be_empty, .. } => {
                let optional = if may_be_empty { "?" } else { "" };
                let items = format!("{id}v0 (\",\" {gap} {id}v0)* {gap}");
                format!("{id}: \"[\" {gap} ({items}){optional} \"]\"\n")
            }
            Shape::Union(branches) => {
                let ids: Vec<_> = (0..branches.len()).map(|at| format!("{id}v{at}")).collect();
                format!("{id}: {}\n", ids.join(" | "))
            }
        };
        let mut parts = parts.into_iter().enumerate();
        parts.try_for_each(|(at, part)| self.value(&format!("{id}v{at}"), part, depth + 1))
    }

    fn shape(&self, schema: &'a Value) -> Option<Shape<'a>> {
        let has = |schema: &Value, keys: &str, but: &str| {
            keys.split(' ').any(|key| key != but && schema.get(key).is_some())
        };
        let only = |schema: &Value, keyword: &str| {
            !has(schema, LEFT_TO_LLGUIDANCE, keyword)
                && !has(schema, "type properties required additionalProperties items minItems", "")
        };
        let schema = if only(schema, "$ref") { resolve(self.root, schema) } else { schema };
        if let Some(branches) = schema["anyOf"].as_array().filter(|_| only(schema, "anyOf")) {
            let is_structured = |branch| !resolve(self.root, branch)["properties"].is_null();
            let is_worth_it =
                branches.iter().any(|b| is_structured(b) || is_structured(&b["items"]));
            return is_worth_it.then_some(Shape::Union(branches));
        }
        match schema["type"].as_str().filter(|_| !has(schema, LEFT_TO_LLGUIDANCE, ""))? {
            "object" => Shape::object(schema),
            "array" => {
                let least = schema.get("minItems").map_or(Some(0), Value::as_u64)?;
                let items = schema.get("items").filter(|items| items.is_object() && least <= 1)?;
                Some(Shape::Array { items, may_be_empty: least == 0 })
            }
            _ => None,
        }
    }

    /// The rule that leaves `schema` to llguidance.
    fn leaf(&self, id: &str, schema: &Value) -> String {
        let rule = |schema: &Value| {
            let options = json!({
                "whitespace_pattern": WHITESPACE,
                "json_allow_general_unicode_escapes": true,
                "coerce_one_of": true,
                "lenient": !self.strict,
            });
            format!("{id}: {}\n", json_rule(schema, options))
        };
        let exact = rule(&self_contained(schema, self.root));
        match (self.compiles, schema["type"].as_str()) {
            (Some(compiles), kind) if !compiles(&format!("start: {id}\n{exact}")) => match kind {
                Some("string" | "object") => rule(&json!({"type": kind})),
                _ => rule(&json!({})),
            },
            _ => exact,
        }
    }
}

impl<'a> Shape<'a> {
    /// An object that has only the keys that it lists.
    fn object(schema: &'a Value) -> Option<Self> {
        let properties = schema["properties"].as_object()?;
        let is_closed = match &schema["additionalProperties"] {
            Value::Null => !properties.is_empty(),
            others => *others == false,
        };
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let (mut members, optional): (Vec<_>, Vec<_>) = properties
            .iter()
            .filter(|(_, member)| **member != false)
            .map(|(name, member)| (name.as_str(), member))
            .partition(|(name, _)| required.iter().any(|required| required == name));
        let is_plain = is_closed && members.len() == required.len();
        members.extend(optional);
        (is_plain && members.len() <= MAX_UNORDERED)
            .then_some(Self::Object { members, required: required.len() })
    }

    /// The schemas inside. The rule for each is named by its place in this list.
    fn parts(&self) -> Vec<&'a Value> {
        match self {
            Self::Object { members, .. } => members.iter().map(|(_, schema)| *schema).collect(),
            Self::Array { items, .. } => vec![items],
            Self::Union(branches) => branches.iter().collect(),
        }
    }
}

/// Rules that define `id` as an object with each member at most once. A rule's parameter has a bit
/// for each member that has been written.
fn object_rules(id: &str, members: &[(&str, &Value)], required: usize) -> String {
    let gap = gap();
    if members.is_empty() {
        return format!("{id}: \"{{\" {gap} \"}}\"\n");
    }
    let done = if required > 0 { format!("%if is_ones([0:{required}])") } else { String::new() };
    let (mut firsts, mut rest) = (Vec::new(), format!("{id}rest::_ : \"\" {done}\n"));
    let mut rules = String::new();
    for (at, (name, _)) in members.iter().enumerate() {
        rules += &format!("{id}m{at}: {} {id}v{at}\n", key(name));
        firsts.push(format!("{id}m{at} {id}rest::{:#x}", 1u64 << at));
        rest += &format!("  | {id}next{at} {id}rest::set_bit({at}) %if bit_clear({at})\n");
        rules += &format!("{id}next{at}: \",\" {gap} {id}m{at}\n");
    }
    let (firsts, optional) = (firsts.join(" | "), if required == 0 { "?" } else { "" });
    format!("{id}: \"{{\" {gap} (({firsts}) {gap}){optional} \"}}\"\n{rest}{rules}")
}
