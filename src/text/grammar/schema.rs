//! What the grammars of tool calls share: reading the parts of a JSON schema.

use std::collections::HashMap;

use serde_json::{Map, Value};

/// llguidance tracks the parameters written so far in 64 bits. With more, the order is fixed.
pub const MAX_UNORDERED: usize = 64;

/// How many `$ref`s in a row are followed.
const MAX_HOPS: usize = 4;

/// Follows references to other parts of `root`.
pub fn resolve<'a>(root: &'a Value, mut schema: &'a Value) -> &'a Value {
    for _ in 0..MAX_HOPS {
        let Some(target) = local_path(&schema["$ref"]).and_then(|path| root.pointer(path)) else {
            break;
        };
        schema = target;
    }
    schema
}

/// The JSON pointer in a reference to a part of the same schema.
fn local_path(reference: &Value) -> Option<&str> {
    reference.as_str()?.strip_prefix('#')
}

/// `schema` with its own `$defs`, which are just the parts of `root` that it leads to.
pub fn self_contained(schema: &Value, root: &Value) -> Value {
    let mut references = References::default();
    let mut whole = references.renumbered(schema);
    let mut definitions = Map::new();
    while let Some((path, number)) = references.unvisited.pop() {
        // One that leads nowhere stays undefined, for the compiler to report.
        if let Some(target) = root.pointer(&path) {
            definitions.insert(number.to_string(), references.renumbered(target));
        }
    }
    if let Some(fields) = whole.as_object_mut().filter(|_| !definitions.is_empty()) {
        fields.insert("$defs".into(), definitions.into());
    }
    whole
}

/// The local references that have been met, by their paths.
#[derive(Default)]
struct References {
    numbers: HashMap<String, usize>,
    unvisited: Vec<(String, usize)>,
}

impl References {
    /// A copy of `schema` without its definitions, whose references are to `$defs` by number.
    fn renumbered(&mut self, schema: &Value) -> Value {
        let mut copy = schema.clone();
        if let Some(fields) = copy.as_object_mut() {
            fields.retain(|key, _| key != "$defs" && key != "definitions");
        }
        self.renumber(&mut copy);
        copy
    }

    fn renumber(&mut self, schema: &mut Value) {
        match schema {
            Value::Array(items) => items.iter_mut().for_each(|item| self.renumber(item)),
            Value::Object(fields) => {
                for (key, field) in fields {
                    match local_path(field).filter(|_| key == "$ref") {
                        Some(path) => *field = format!("#/$defs/{}", self.number(path)).into(),
                        None => self.renumber(field),
                    }
                }
            }
            _ => {}
        }
    }

    fn number(&mut self, path: &str) -> usize {
        let next = self.numbers.len();
        *self.numbers.entry(path.into()).or_insert_with(|| {
            self.unvisited.push((path.into(), next));
            next
        })
    }
}
