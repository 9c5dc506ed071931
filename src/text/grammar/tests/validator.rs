//! A plain reading of JSON Schema, which shares nothing with the code that writes grammars.

use serde_json::Value;

type Test = fn(&str) -> bool;

/// The patterns that generated schemas use, each with what it means.
pub const PATTERNS: [(&str, Test); 7] = [
    ("^a", |text| text.starts_with('a')),
    ("b", |text| text.contains('b')),
    ("^a|/$", |text| text.starts_with('a') || text.ends_with('/')),
    ("^[a-c]*$", |text| text.chars().all(|c| matches!(c, 'a'..='c'))),
    ("^(?!a).?$", |text| text.chars().count() <= 1 && text != "a" && text != "\n"),
    ("[é🌊]", |text| text.contains(['é', '🌊'])),
    (r#"^[^"\\]+$"#, |text| !text.is_empty() && !text.contains(['"', '\\'])),
];

fn matches(pattern: &str, text: &str) -> bool {
    PATTERNS.iter().find(|(known, _)| *known == pattern).unwrap().1(text)
}

pub fn equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| equal(a, b)))
        }
        _ => a == b,
    }
}

pub fn is_valid(root: &Value, schema: &Value, value: &Value) -> bool {
    let Value::Object(keywords) = schema else { return *schema != false };
    let valid = |schema: &Value, value: &Value| is_valid(root, schema, value);
    keywords.iter().all(|(key, given)| {
        let list = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
        let passed = || list.iter().filter(|branch| valid(branch, value)).count();
        let (bound, text) =
            (given.as_f64().unwrap_or_default(), given.as_str().unwrap_or_default());
        let within = |len: usize| match key.starts_with("min") {
            true => len as f64 >= bound,
            false => len as f64 <= bound,
        };
        let number = value.as_f64().unwrap_or_default();
        match (key.as_str(), value) {
            ("type", _) => list.iter().any(|name| has_type(name.as_str().unwrap(), value)),
            ("const", _) => equal(given, value),
            ("enum", _) => list.iter().any(|listed| equal(listed, value)),
            ("$ref", _) => valid(root.pointer(&text[1..]).unwrap(), value),
            ("not", _) => !valid(given, value),
            ("allOf", _) => passed() == list.len(),
            ("anyOf", _) => passed() > 0,
            ("oneOf", _) => passed() == 1,
            ("if", _) => valid(&schema[if valid(given, value) { "then" } else { "else" }], value),
            ("minimum", Value::Number(_)) => number >= bound,
            ("maximum", Value::Number(_)) => number <= bound,
            ("exclusiveMinimum", Value::Number(_)) => number > bound,
            ("exclusiveMaximum", Value::Number(_)) => number < bound,
            ("multipleOf", Value::Number(_)) => number % bound == 0.0,
            ("minLength" | "maxLength", Value::String(string)) => within(string.chars().count()),
            ("pattern", Value::String(string)) => matches(text, string),
            ("minItems" | "maxItems", Value::Array(items)) => within(items.len()),
            ("prefixItems", Value::Array(items)) => {
                list.iter().zip(items).all(|(s, v)| valid(s, v))
            }
            ("items", Value::Array(items)) => {
                let listed = schema["prefixItems"].as_array().map_or(0, Vec::len);
                items.iter().skip(listed).all(|item| valid(given, item))
            }
            ("contains", Value::Array(items)) => items.iter().any(|item| valid(given, item)),
            ("minProperties" | "maxProperties", Value::Object(members)) => within(members.len()),
            ("required", Value::Object(_)) => has_all(given, value),
            (_, Value::Object(members)) => members.iter().all(|(name, member)| {
                let patterns = schema["patternProperties"].as_object().into_iter().flatten();
                let mut matched = patterns.filter(|(pattern, _)| matches(pattern, name));
                match key.as_str() {
                    "properties" => valid(&given[name], member),
                    "patternProperties" => matched.all(|(_, schema)| valid(schema, member)),
                    "additionalProperties" => {
                        schema["properties"].get(name).is_some()
                            || matched.next().is_some()
                            || valid(given, member)
                    }
                    "propertyNames" => valid(given, &name.as_str().into()),
                    "dependentRequired" => has_all(&given[name], value),
                    "dependentSchemas" => valid(&given[name], value),
                    _ => true,
                }
            }),
            _ => true,
        }
    })
}

fn has_all(names: &Value, object: &Value) -> bool {
    names.as_array().into_iter().flatten().all(|name| object.get(name.as_str().unwrap()).is_some())
}

fn has_type(name: &str, value: &Value) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(n) => {
            name == "number" || (name == "integer" && n.as_f64().unwrap() % 1.0 == 0.0)
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}
