//! Reads a schema into shapes: the keywords that combine other schemas.
//!
//! Every part can be read for the values that it allows or for those that it rejects, which is what
//! `not`, `oneOf` and `if` need. What cannot be described either way is [widened], never narrowed.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    references::References,
    shape::{Condition, Conditions, Kind, Object, Shape, Union, everything, widened},
};
use crate::text::grammar::{
    limits::MAX_MEMBERS,
    terms::{Term, Terms},
};

/// How many shapes an intersection may multiply into. The parser follows all that still fit.
const MAX_PRODUCT: usize = 64;

/// Each branch of a `oneOf` is compared with every other.
const MAX_EXCLUSIVE: usize = 256;

/// How many `$ref`s in a row an outline follows.
const MAX_HOPS: usize = 8;

const TOO_MANY: &str = "its unions have too many branches";

pub struct Reader<'a, 't> {
    pub terms: &'t mut Terms,
    /// What makes the schema no schema at all.
    pub malformed: Option<String>,
    references: References<'a>,
    parts: Vec<&'a Value>,
    numbers: HashMap<*const Value, usize>,
    /// `None` while the condition is being read.
    known: HashMap<Condition, Option<Union<'a>>>,
}

impl<'a, 't> Reader<'a, 't> {
    pub fn new(root: &'a Value, terms: &'t mut Terms) -> Self {
        let (references, parts) = (References::new(root), vec![&Value::Bool(false)]);
        let (numbers, known) = Default::default();
        Self { terms, malformed: None, references, parts, numbers, known }
    }

    pub fn number(&mut self, part: &'a Value) -> usize {
        *self.numbers.entry(part).or_insert_with(|| {
            self.parts.push(part);
            self.parts.len() - 1
        })
    }

    /// That a value is `valid` under `schema`, or is not.
    pub fn condition(&mut self, schema: &'a Value, valid: bool) -> Conditions {
        let is_empty = schema.as_object().is_some_and(|keywords| keywords.is_empty());
        match schema.as_bool().or(is_empty.then_some(true)) {
            Some(allows_all) if allows_all == valid => [].into(),
            Some(_) => [Condition::NEVER].into(),
            None => [Condition::Valid(self.number(schema), valid)].into(),
        }
    }

    /// The values that meet all of `conditions`.
    pub fn meeting(&mut self, conditions: &Conditions) -> Union<'a> {
        let unions = conditions.iter().map(|&condition| self.read(condition)).collect();
        self.all_of(unions)
    }

    /// The values that are `valid` under `schema`, or those that are not.
    pub fn shapes(&mut self, schema: &'a Value, valid: bool) -> Union<'a> {
        let conditions = self.condition(schema, valid);
        self.meeting(&conditions)
    }

    fn read(&mut self, condition: Condition) -> Union<'a> {
        let shapes = match self.known.get(&condition) {
            _ if self.terms.fuel.check().is_err() => Vec::new(),
            Some(Some(known)) => known.clone(),
            Some(None) => widened(everything(), "a `$ref` leads back to itself"),
            None => {
                self.known.insert(condition, None);
                let shapes = match condition {
                    Condition::Valid(part, valid) => self.keywords(self.parts[part], valid),
                    Condition::Equals(part) => self.listed(std::slice::from_ref(self.parts[part])),
                };
                self.known.insert(condition, Some(shapes.clone()));
                shapes
            }
        };
        self.terms.fuel.spend(shapes.iter().map(Shape::cost).sum());
        shapes
    }

    fn keywords(&mut self, schema: &'a Value, valid: bool) -> Union<'a> {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(allows_all) => {
                return if *allows_all == valid { everything() } else { vec![] };
            }
            _ => return widened(everything(), "a schema must be an object or a boolean"),
        };
        // What the other keywords say may be all that keeps these branches apart.
        let exclusive = schema["oneOf"].as_array().filter(|_| valid);
        let keys = keywords.keys().filter(|key| *key != "oneOf" || exclusive.is_none());
        let unions = keys.filter_map(|key| self.keyword(schema, key, valid)).collect();
        let shapes = if valid { self.all_of(unions) } else { self.any_of(unions) };
        match exclusive {
            Some(branches) => self.exactly_one(&shapes, branches),
            None => shapes,
        }
    }

    /// `None` for an annotation.
    fn keyword(&mut self, schema: &'a Value, key: &str, valid: bool) -> Option<Union<'a>> {
        Some(match (key, &schema[key]) {
            ("not", inner) => self.shapes(inner, !valid),
            ("$ref", reference) => match self.references.resolve(reference) {
                Some(target) => self.shapes(target, valid),
                None => {
                    let why = format!("`$ref` {reference} is not in the schema");
                    // Another document may well exist, but it is never fetched.
                    if reference.as_str().is_none_or(|address| address.starts_with('#')) {
                        self.malformed = Some(why.clone());
                    }
                    widened(everything(), &why)
                }
            },
            ("allOf" | "anyOf", Value::Array(branches)) => {
                let unions = branches.iter().map(|branch| self.shapes(branch, valid)).collect();
                if (key == "allOf") == valid { self.all_of(unions) } else { self.any_of(unions) }
            }
            ("oneOf", Value::Array(branches)) => self.none_or_several(branches),
            ("if", test) => {
                let cases = [("then", true), ("else", false)].map(|(key, passes)| {
                    let outcome = schema.get(key).unwrap_or(&Value::Bool(true));
                    let both = vec![self.shapes(test, passes), self.shapes(outcome, valid)];
                    self.all_of(both)
                });
                self.any_of(cases.into())
            }
            _ => return self.assertion(schema, key, valid),
        })
    }

    /// The values of `within` that are valid under exactly one of `branches`.
    fn exactly_one(&mut self, within: &Union<'a>, branches: &'a [Value]) -> Union<'a> {
        let allowed = branches.iter().map(|branch| {
            let shapes = self.shapes(branch, true);
            self.intersection(within, &shapes)
        });
        let allowed: Vec<_> = allowed.collect();
        if branches.len() > MAX_EXCLUSIVE {
            return widened(self.any_of(allowed), TOO_MANY);
        }
        let mut unions = Vec::new();
        for (own, shape) in
            allowed.iter().enumerate().flat_map(|(i, u)| u.iter().map(move |s| (i, s)))
        {
            let mut alone = vec![shape.clone()];
            for other in (0..branches.len()).filter(|&other| other != own) {
                if allowed[other].iter().any(|theirs| self.may_overlap(shape, theirs)) {
                    let rejected = self.shapes(&branches[other], false);
                    alone = self.intersection(&alone, &rejected);
                }
            }
            if let Some(why) = alone.iter().find_map(|shape| shape.unenforced.clone()) {
                let why = format!("the branches of a `oneOf` may overlap, and {why}");
                alone = widened(vec![shape.clone()], &why);
            }
            unions.push(alone);
        }
        self.any_of(unions)
    }

    fn none_or_several(&mut self, branches: &'a [Value]) -> Union<'a> {
        let (mut none, mut some, mut several) = (everything(), Vec::new(), Vec::new());
        for branch in branches {
            let (allowed, rejected) = (self.shapes(branch, true), self.shapes(branch, false));
            none = self.intersection(&none, &rejected);
            several.push(self.intersection(&some, &allowed));
            some = self.any_of(vec![some, allowed]);
        }
        several.push(none);
        self.any_of(several)
    }

    pub fn all_of(&mut self, unions: Vec<Union<'a>>) -> Union<'a> {
        let all = unions.into_iter().reduce(|a, b| self.intersection(&a, &b));
        all.unwrap_or_else(everything)
    }

    pub fn any_of(&mut self, unions: Vec<Union<'a>>) -> Union<'a> {
        let (mut shapes, mut strings, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for shape in unions.into_iter().flatten() {
            match shape {
                Shape { kind: Kind::String(term), unenforced: None } => strings.push(term),
                _ if seen.insert(shape.clone()) => shapes.push(shape),
                _ => {}
            }
        }
        if !strings.is_empty() {
            let is_any = strings.contains(&Term::ANY);
            let term = if is_any { Term::ANY } else { self.terms.either(&strings) };
            shapes.push(Shape { kind: Kind::String(term), unenforced: None });
        }
        if shapes.len() > MAX_MEMBERS { widened(everything(), TOO_MANY) } else { shapes }
    }

    fn intersection(&mut self, a: &Union<'a>, b: &Union<'a>) -> Union<'a> {
        let mut both = Vec::new();
        for (ours, theirs) in a.iter().flat_map(|ours| b.iter().map(move |theirs| (ours, theirs))) {
            // Conditions on a tag rule out most pairs of a large product.
            let is_product = a.len() > 1 && b.len() > 1 && both.len() > 8;
            both.extend(self.common(ours, theirs).filter(|s| !is_product || self.may_exist(s)));
            if both.len() > MAX_PRODUCT.max(a.len() + b.len()) || self.terms.fuel.check().is_err() {
                return widened(a.clone(), TOO_MANY);
            }
        }
        self.any_of(vec![both])
    }

    fn common(&mut self, a: &Shape<'a>, b: &Shape<'a>) -> Option<Shape<'a>> {
        self.terms.fuel.spend(1);
        self.terms.fuel.check().ok()?;
        let both = a.intersection(b, self.terms)?;
        self.terms.fuel.spend(a.cost() + b.cost());
        Some(both)
    }

    fn may_overlap(&mut self, a: &Shape<'a>, b: &Shape<'a>) -> bool {
        self.common(a, b).is_some_and(|both| self.may_exist(&both))
    }

    /// False if `shape` is an object with a required member that can have no value.
    fn may_exist(&mut self, shape: &Shape<'a>) -> bool {
        let Kind::Object(object) = &shape.kind else { return true };
        let members = object.members.iter().zip(self.member_conditions(object));
        members.filter(|(member, _)| member.is_required).all(|(_, conditions)| {
            let outlines = conditions.into_iter().map(|it| self.outline(it)).collect();
            !self.all_of(outlines).is_empty()
        })
    }

    /// At least the values that meet `condition`, found without reading any schema inside its own,
    /// which could be the one that is being read.
    fn outline(&mut self, condition: Condition) -> Union<'a> {
        let Condition::Valid(part, valid) = condition else { return self.read(condition) };
        let mut schema = self.parts[part];
        for _ in 0..if valid { MAX_HOPS } else { 0 } {
            schema = self.references.resolve(&schema["$ref"]).unwrap_or(schema);
        }
        let holds_no_schema = |(key, value): (&String, &Value)| {
            ["const", "enum", "type", "default", "examples"].contains(&&**key)
                || !(key == "$ref" || value.is_object() || value.is_array())
        };
        if schema.as_object().is_none_or(|keywords| keywords.iter().all(holds_no_schema)) {
            return self.shapes(schema, valid);
        }
        let has_type = valid && schema.get("type").is_some();
        has_type.then(|| self.assertion(schema, "type", true)).flatten().unwrap_or_else(everything)
    }

    /// All that the value of each of the object's members must meet.
    pub fn member_conditions(&mut self, object: &Object<'a>) -> Vec<Conditions> {
        let mut all: Vec<_> = object.members.iter().map(|member| member.value.clone()).collect();
        let names = object.members.iter().map(|member| member.name.to_owned()).collect();
        for (keys, conditions) in &object.by_key {
            let covered = self.terms.among(&names, *keys);
            let members = all.iter_mut().zip(&object.members);
            for (own, _) in members.filter(|(_, member)| covered.contains(member.name)) {
                own.extend(conditions);
            }
        }
        all
    }
}
