//! Bounds on what llguidance is given. It limits its own work only between steps, and it recurses once
//! for each link in a chain of rules, references or properties.

use serde_json::{Map, Value};

/// The cost of a pattern grows with the square of its optional parts. This many take 0.1 s.
const MAX_OPERATORS: usize = 2048;

/// What begins a group or a repetition.
pub const OPERATORS: [char; 4] = ['?', '*', '{', '('];

/// Cost also grows with the properties of an object, the listed items of an array and the branches of a union.
pub const MAX_MEMBERS: usize = 1024;

/// The alternatives that the parser may hold at once: an optional member takes about four.
pub const MAX_PARSER_ITEMS: usize = 8 * MAX_MEMBERS;

/// Enough for the longest chain that fits in the API's limit on one schema. Only what is used is
/// ever backed by memory.
#[cfg(not(target_arch = "wasm32"))]
const STACK_BYTES: usize = 256 << 20;

/// A parameter with a reference gets a copy of what it refers to, so rules can outgrow their schemas.
const MAX_RULES_BYTES: usize = 8 << 20;

pub fn check_rules(rules: &str) -> Result<(), String> {
    if rules.len() > MAX_RULES_BYTES {
        return Err("it is too large once its references are expanded".into());
    }
    Ok(())
}

/// Checks the parts of one grammar, and adds up what its patterns cost.
#[derive(Default)]
pub struct Limits {
    /// The sum of the squares of each pattern's groups and repetitions.
    pattern_cost: usize,
}

impl Limits {
    pub fn check_operators(&mut self, count: usize) -> Result<(), String> {
        self.pattern_cost += count.min(MAX_OPERATORS + 1).pow(2);
        if self.pattern_cost > MAX_OPERATORS.pow(2) {
            return Err(format!(
                "its patterns cost more than one with {MAX_OPERATORS} groups and repetitions"
            ));
        }
        Ok(())
    }

    pub fn check_pattern(&mut self, pattern: &str) -> Result<(), String> {
        self.check_operators(pattern.matches(OPERATORS).count())
    }

    pub fn check_schema(&mut self, schema: &Value) -> Result<(), String> {
        match schema {
            Value::Array(items) => items.iter().try_for_each(|item| self.check_schema(item)),
            Value::Object(fields) => {
                for key in ["properties", "required", "prefixItems", "anyOf", "oneOf", "allOf"] {
                    let list = &schema[key];
                    let count = list.as_array().map(Vec::len).or(list.as_object().map(Map::len));
                    if count > Some(MAX_MEMBERS) {
                        return Err(format!("`{key}` has over {MAX_MEMBERS} members"));
                    }
                }
                let keys = schema["patternProperties"].as_object().into_iter().flat_map(Map::keys);
                keys.map(String::as_str)
                    .chain(schema["pattern"].as_str())
                    .try_for_each(|pattern| self.check_pattern(pattern))?;
                fields.values().try_for_each(|field| self.check_schema(field))
            }
            _ => Ok(()),
        }
    }
}

/// Runs `work` where deep recursion cannot overflow the stack, which would abort the process.
#[cfg(not(target_arch = "wasm32"))]
pub fn on_deep_stack<T: Send>(
    work: impl FnOnce() -> Result<T, String> + Send,
) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().name("weir-grammar".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn_scoped(scope, work).map_err(|error| error.to_string())?;
        thread.join().map_err(|_| "the grammar's compiler failed")?
    })
}

#[cfg(target_arch = "wasm32")]
pub fn on_deep_stack<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    work()
}
