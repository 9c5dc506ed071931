//! The variables of one rendering, and the bounds on its work.

use std::sync::Arc;

use super::{
    Dict, Error, Result, Value,
    value::{Missing, UNDEFINED},
};

/// Of statements and expressions together. A macro may recurse as deeply as a client nests a schema.
const MAX_DEPTH: usize = 600;

/// A step is one expression or block, and these take some seconds. Many templates look through the later
/// messages for each message, which this allows for ten thousand, but a request can hold a million.
const MAX_STEPS: usize = 1 << 28;

/// How much can be copied or searched in the time of a step.
const STEP_BYTES: usize = 256;
const STEP_ITEMS: usize = 4;

pub struct Context<'a> {
    inputs: &'a Dict,
    /// A stack, in which each scope sees its parent and not its caller.
    scopes: Vec<Scope>,
    depth: usize,
    steps_left: usize,
    /// Whether what has run so far may depend on a condition.
    pub has_branched: bool,
}

struct Scope {
    parent: Option<usize>,
    variables: Vec<(Arc<Value>, Value)>,
}

impl<'a> Context<'a> {
    pub fn new(inputs: &'a Dict) -> Self {
        let scopes = vec![Scope { parent: None, variables: Vec::new() }];
        Self { inputs, scopes, depth: 0, steps_left: MAX_STEPS, has_branched: false }
    }

    pub fn scope(&self) -> usize {
        self.scopes.len() - 1
    }

    /// Runs `body` in a new scope inside the present one.
    pub fn nested<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        self.inside(self.scope(), body)
    }

    pub fn inside<T>(&mut self, parent: usize, body: impl FnOnce(&mut Self) -> T) -> T {
        // A macro that was stored in a namespace can outlive its scope.
        let parent = Some(parent.min(self.scope()));
        self.scopes.push(Scope { parent, variables: Vec::new() });
        let result = body(self);
        self.scopes.pop();
        result
    }

    pub fn deeper<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(Error::new("the template recurses too deeply"));
        }
        self.spend(1)?;
        self.depth += 1;
        let result = body(self);
        self.depth -= 1;
        result
    }

    pub fn spend(&mut self, steps: usize) -> Result<()> {
        let spent = || Error::of_input("the conversation is too long for the template");
        self.steps_left = self.steps_left.checked_sub(steps).ok_or_else(spent)?;
        Ok(())
    }

    /// Pays for an expression's value: for reading a string, or for making a list that nothing else holds.
    pub fn charge(&mut self, value: Value) -> Result<Value> {
        match &value {
            Value::Str(text) => {
                text.check_size()?;
                self.spend(text.len() / STEP_BYTES + text.client_ranges().len() / STEP_ITEMS)?;
            }
            Value::Seq(_, items) if Arc::strong_count(items) == 1 => {
                self.spend(items.len() / STEP_ITEMS)?;
            }
            _ => {}
        }
        Ok(value)
    }

    /// Tests a condition.
    pub fn holds(&mut self, value: &Value) -> bool {
        self.has_branched = true;
        value.is_true()
    }

    pub fn get(&self, name: &Arc<Value>) -> Value {
        let mut scopes = std::iter::successors(self.scopes.last(), |s| self.scopes.get(s.parent?));
        let local = scopes.find_map(|scope| scope.variables.iter().find(|(key, _)| key == name));
        match local.map(|(_, value)| value).or_else(|| self.inputs.get(&**name)) {
            Some(value) => value.clone(),
            None => Value::Undefined(Missing::Variable(name.clone())),
        }
    }

    pub fn set(&mut self, name: &Arc<Value>, value: Value) {
        let scope = self.scope();
        let variables = &mut self.scopes[scope].variables;
        let at = variables.iter().position(|(key, _)| key == name).unwrap_or_else(|| {
            variables.push((name.clone(), UNDEFINED));
            variables.len() - 1
        });
        variables[at].1 = value;
    }
}
