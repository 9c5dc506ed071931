//! Finds the part of a schema that a `$ref` names.

use std::{cell::OnceCell, collections::HashMap};

use serde_json::Value;

pub struct References<'a> {
    root: &'a Value,
    /// The parts with an `$id` or an `$anchor`, by what refers to them.
    named: OnceCell<HashMap<String, &'a Value>>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, named: OnceCell::new() }
    }

    pub fn resolve(&self, reference: &Value) -> Option<&'a Value> {
        let reference = reference.as_str()?;
        let named = |name: &str| self.named.get_or_init(|| names(self.root)).get(name).copied();
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let document = if document.is_empty() { self.root } else { named(document)? };
        let target = document.pointer(fragment).or_else(|| document.pointer(&unescaped(fragment)?));
        target.or_else(|| named(&format!("#{fragment}")))
    }
}

fn names(root: &Value) -> HashMap<String, &Value> {
    let (mut named, mut unvisited) = (HashMap::new(), vec![root]);
    while let Some(part) = unvisited.pop() {
        let id = part["$id"].as_str().map(|id| id.trim_end_matches('#'));
        // A reference may be relative to its own schema's address.
        let file = id.filter(|id| !id.contains('#')).and_then(|id| id.rsplit('/').next());
        let anchor = part["$anchor"].as_str().map(|anchor| format!("#{anchor}"));
        let names = id.into_iter().chain(file).map(String::from).chain(anchor);
        named.extend(names.map(|name| (name, part)));
        unvisited.extend(part.as_array().into_iter().flatten());
        unvisited.extend(part.as_object().into_iter().flat_map(|fields| fields.values()));
    }
    named
}

/// Undoes a URI's percent-encoding. The crate for that is not in the browser's build.
fn unescaped(fragment: &str) -> Option<String> {
    let mut pieces = fragment.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
