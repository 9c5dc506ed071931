//! Reads the keywords that say something about values of one type, and `type`, `enum` and `const`.
//!
//! Each function gives the values that pass the keyword if `valid`, and those that fail it otherwise.

use std::{collections::BTreeSet, rc::Rc};

use serde_json::{Map, Value};

use super::{
    decimal::Decimal,
    formats,
    numbers::{Bound, Numbers, Step},
    reader::Reader,
    shape::{
        Array, Condition, Conditions, Count, Kind, Member, Object, Union, everything, exact,
        other_types, widened,
    },
};
use crate::text::grammar::{
    limits::{MAX_COUNT, MAX_MEMBERS},
    terms::Term,
};

const MISSHAPEN: &str = "its value is not of the right kind";
const UNSUPPORTED: &str = "it is not supported";

/// No rule can say that some member or item, whichever it is, is invalid.
const NOT_NEGATABLE: &str = "it cannot be negated";

/// For finding out whether a `multipleOf` can be enforced.
const STEP_FUEL: usize = 2000;

type Kinds<'a> = Result<Vec<Kind<'a>>, String>;

impl<'a> Reader<'a, '_> {
    /// `None` for an annotation.
    pub fn assertion(&mut self, schema: &'a Value, key: &str, valid: bool) -> Option<Union<'a>> {
        let (subject, kinds) = match (key, &schema[key]) {
            ("type", _) => return Some(self.types(schema, valid)),
            ("const", value) => return Some(self.among(std::slice::from_ref(value), valid)),
            ("enum", Value::Array(values)) => return Some(self.among(values, valid)),
            ("dependencies" | "dependentRequired" | "dependentSchemas", Value::Object(by_name)) => {
                return Some(self.dependencies(by_name, valid));
            }
            ("enum" | "allOf" | "anyOf" | "oneOf", _) => {
                return Some(widened(everything(), &format!("`{key}`: {MISSHAPEN}")));
            }
            ("$dynamicRef" | "$recursiveRef", _) => {
                return Some(widened(everything(), &format!("`{key}`: {UNSUPPORTED}")));
            }
            // The fourth draft's flags, which are read with their bounds.
            ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_))
            | ("uniqueItems", Value::Bool(false))
            | ("unevaluatedItems" | "unevaluatedProperties", Value::Bool(true)) => return None,
            ("additionalItems", _) if !schema["items"].is_array() => return None,
            ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf", _) => {
                self.terms.fuel.spend(if key == "multipleOf" { STEP_FUEL } else { 0 });
                (Kind::Number(Numbers::default()), numbers(schema, key, valid))
            }
            ("minLength" | "maxLength" | "pattern" | "format", value) => {
                let strings = self.strings(key, value, valid);
                (Kind::String(Term::ANY), strings.map(|term| vec![Kind::String(term)]))
            }
            (
                "minItems" | "maxItems" | "prefixItems" | "items" | "additionalItems"
                | "uniqueItems" | "contains" | "unevaluatedItems",
                _,
            ) => (Kind::Array(Array::default()), self.arrays(schema, key, valid)),
            (
                "minProperties"
                | "maxProperties"
                | "required"
                | "properties"
                | "patternProperties"
                | "additionalProperties"
                | "propertyNames"
                | "unevaluatedProperties",
                _,
            ) => (Kind::Object(Object::default()), self.objects(schema, key, valid)),
            _ => return None,
        };
        let others = if valid { other_types(&subject) } else { Vec::new() };
        let shapes = match kinds {
            Ok(kinds) => exact(kinds),
            Err(why) => widened(exact([subject]), &format!("`{key}`: {why}")),
        };
        Some([shapes, others].concat())
    }

    fn types(&mut self, schema: &'a Value, valid: bool) -> Union<'a> {
        const TYPES: [&str; 7] =
            ["null", "boolean", "integer", "number", "string", "array", "object"];
        let given = &schema["type"];
        let names = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
        if let Some(name) = names.iter().find(|name| !TYPES.iter().any(|known| *name == known)) {
            self.malformed = Some(format!("{name} is not a `type`"));
        }
        let has = |name: &str| names.iter().any(|given| given == name);
        let mut shapes = everything();
        shapes.retain(|shape| match shape.kind {
            // OpenAPI's keyword, which some of zod's converters write.
            Kind::Word("null") => valid == (has("null") || schema["nullable"] == true),
            Kind::Word(_) => valid == has("boolean"),
            Kind::Number(_) => valid == has("number") && (valid || !has("integer")),
            Kind::String(_) => valid == has("string"),
            Kind::Array(_) => valid == has("array"),
            Kind::Object(_) => valid == has("object"),
        });
        if has("integer") && !has("number") {
            shapes.extend(exact([Kind::Number(Numbers::with_step(Step::ONE, valid))]));
        }
        shapes
    }

    fn among(&mut self, values: &'a [Value], valid: bool) -> Union<'a> {
        let listed = self.listed(values);
        if valid {
            return listed;
        }
        let unions = listed.into_iter().map(|shape| {
            let others = match &shape.kind {
                word @ Kind::Word(_) => {
                    return everything().into_iter().filter(|other| other.kind != *word).collect();
                }
                _ if shape.unenforced.is_some() => return widened(everything(), NOT_NEGATABLE),
                Kind::String(words) => exact([Kind::String(self.terms.not(*words))]),
                Kind::Number(numbers) => exact(between(numbers.listed.iter().flat_map(|l| &**l))),
                Kind::Array(_) => widened(exact([Kind::Array(Array::default())]), NOT_NEGATABLE),
                Kind::Object(_) => widened(exact([Kind::Object(Object::default())]), NOT_NEGATABLE),
            };
            [others, other_types(&shape.kind)].concat()
        });
        let unions = unions.collect();
        self.all_of(unions)
    }

    /// Just `values`.
    pub fn listed(&mut self, values: &'a [Value]) -> Union<'a> {
        let (mut kinds, mut words, mut numbers) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        let exactly = |len: usize| Count { min: len as u32, max: Some(len as u32) };
        for value in values {
            let mut equal = |value| Conditions::from([Condition::Equals(self.number(value))]);
            match value {
                Value::Null => kinds.push(Kind::Word("null")),
                Value::Bool(value) => kinds.push(Kind::Word(if *value { "true" } else { "false" })),
                Value::Number(_) => numbers.extend(Decimal::new(value)),
                Value::String(word) => _ = words.insert(word.clone()),
                Value::Array(items) => kinds.push(Kind::Array(Array {
                    prefix: items.iter().map(equal).collect(),
                    rest: Conditions::new(),
                    count: exactly(items.len()),
                })),
                Value::Object(fields) => {
                    let members = fields.iter().map(|(name, value)| required(name, equal(value)));
                    let count = exactly(fields.len());
                    kinds.push(Kind::Object(Object { count, ..Object::with(members) }));
                }
            }
        }
        kinds.extend((!words.is_empty()).then(|| Kind::String(self.terms.listed(words))));
        let mut shapes = exact(kinds);
        // The request's JSON was read into 64-bit numbers, so the last digits of these are lost.
        if numbers.iter().any(|number| number.magnitude > 20 && number.digits.len() > 15) {
            let any = exact([Kind::Number(Numbers::default())]);
            shapes.extend(widened(any, "a listed number has over 20 digits"));
        } else if !numbers.is_empty() {
            let listed = Some(Rc::new(numbers));
            shapes.extend(exact([Kind::Number(Numbers { listed, ..Numbers::default() })]));
        }
        self.any_of(vec![shapes])
    }

    fn strings(&mut self, key: &str, value: &Value, valid: bool) -> Result<Term, String> {
        let matching = match key {
            "pattern" => self.terms.containing(value.as_str().ok_or(MISSHAPEN)?)?,
            "format" => match formats::pattern(value.as_str().ok_or(MISSHAPEN)?)? {
                Some(pattern) => self.terms.matching(&pattern)?,
                None => Term::ANY,
            },
            _ => {
                let length = |Count { min, max }| self.terms.repeat(Term::CHAR, min, max);
                return Ok(count(key, value, valid)?.map_or(Term::NOTHING, length));
            }
        };
        Ok(if valid { matching } else { self.terms.not(matching) })
    }

    fn arrays(&mut self, schema: &'a Value, key: &str, valid: bool) -> Kinds<'a> {
        let (any, value) = (Array::default, &schema[key]);
        let arrays = match (key, value) {
            ("minItems" | "maxItems", _) => {
                Vec::from_iter(count(key, value, valid)?.map(|count| Array { count, ..any() }))
            }
            ("prefixItems" | "items", Value::Array(items)) if items.len() > MAX_MEMBERS => {
                return Err(format!("it has over {MAX_MEMBERS} members"));
            }
            ("prefixItems" | "items", Value::Array(items)) if valid => {
                let prefix = items.iter().map(|item| self.condition(item, true)).collect();
                vec![Array { prefix, ..any() }]
            }
            ("prefixItems" | "items", Value::Array(items)) => {
                let failing = items.iter().enumerate().map(|(at, item)| Array {
                    prefix: [vec![Conditions::new(); at], vec![self.condition(item, false)]]
                        .concat(),
                    count: Count { min: at as u32 + 1, max: None },
                    ..any()
                });
                failing.collect()
            }
            ("items" | "additionalItems", _) => {
                let listed = &schema[if key == "items" { "prefixItems" } else { "items" }];
                let prefix = vec![Conditions::new(); listed.as_array().map_or(0, Vec::len)];
                match self.condition(value, true) {
                    rest if valid => vec![Array { prefix, rest, ..any() }],
                    rest if rest.is_empty() => Vec::new(),
                    _ => return Err(NOT_NEGATABLE.into()),
                }
            }
            ("prefixItems", _) => return Err(MISSHAPEN.into()),
            _ => return Err(UNSUPPORTED.into()),
        };
        Ok(arrays.into_iter().map(Kind::Array).collect())
    }

    fn objects(&mut self, schema: &'a Value, key: &str, valid: bool) -> Kinds<'a> {
        let (any, value) = (Object::default, &schema[key]);
        let objects = match key {
            "minProperties" | "maxProperties" => {
                Vec::from_iter(count(key, value, valid)?.map(|count| Object { count, ..any() }))
            }
            "required" => with_names(value, valid)?,
            "properties" => {
                let members = value.as_object().ok_or(MISSHAPEN)?.iter().map(|(name, schema)| {
                    Member { name, value: self.condition(schema, valid), is_required: !valid }
                });
                all_or_any(members, valid)
            }
            _ => match self.by_key(schema, key)? {
                by_key if valid => vec![Object { by_key, ..any() }],
                by_key if by_key.iter().all(|(_, conditions)| conditions.is_empty()) => Vec::new(),
                _ => return Err(NOT_NEGATABLE.into()),
            },
        };
        Ok(objects.into_iter().map(Kind::Object).collect())
    }

    /// What a keyword asks of the values of some sets of keys.
    fn by_key(&mut self, schema: &'a Value, key: &str) -> Result<Vec<(Term, Conditions)>, String> {
        let patterns = schema["patternProperties"].as_object().into_iter().flatten();
        match key {
            "patternProperties" => patterns
                .map(|(keys, value)| {
                    Ok((self.terms.containing(keys)?, self.condition(value, true)))
                })
                .collect(),
            "additionalProperties" => {
                let declared = patterns.map(|(keys, _)| self.terms.containing(keys));
                let mut declared = declared.collect::<Result<Vec<_>, _>>()?;
                let names = schema["properties"].as_object().into_iter().flat_map(Map::keys);
                declared.push(self.terms.listed(names.cloned().collect()));
                let declared = self.terms.either(&declared);
                Ok(vec![(self.terms.not(declared), self.condition(&schema[key], true))])
            }
            "propertyNames" => {
                let mut names = Vec::new();
                for shape in self.shapes(&schema[key], true) {
                    match (shape.kind, shape.unenforced) {
                        (Kind::String(_), Some(why)) => return Err(why.to_string()),
                        (Kind::String(term), None) => names.push(term),
                        _ => {}
                    }
                }
                let names = self.terms.either(&names);
                Ok(match self.terms.not(names) {
                    Term::NOTHING => vec![(Term::ANY, Conditions::new())],
                    barred => vec![(barred, [Condition::NEVER].into())],
                })
            }
            _ => Err(UNSUPPORTED.into()),
        }
    }

    /// An object that has one of the names must also have other names, or be valid under a schema.
    fn dependencies(&mut self, by_name: &'a Map<String, Value>, valid: bool) -> Union<'a> {
        let objects = |objects: Vec<Object<'a>>| exact(objects.into_iter().map(Kind::Object));
        let unions = by_name.iter().map(|(name, demand)| {
            let demand = match with_names(demand, valid) {
                Ok(with_names) => objects(with_names),
                Err(_) => self.shapes(demand, valid),
            };
            let present = objects(vec![Object::with([required(name, Conditions::new())])]);
            let mut shapes = self.all_of(vec![present, demand]);
            if valid {
                shapes.extend(objects(vec![Object::with([absent(name)])]));
                shapes.extend(other_types(&Kind::Object(Object::default())));
            }
            shapes
        });
        let unions = unions.collect();
        if valid { self.all_of(unions) } else { self.any_of(unions) }
    }
}

fn numbers<'a>(schema: &Value, key: &str, valid: bool) -> Kinds<'a> {
    let value = Decimal::new(&schema[key]).ok_or(MISSHAPEN)?;
    let (is_low, inclusive) = match key {
        "multipleOf" => {
            let step =
                Step::new(&value).ok_or_else(|| format!("{} is not supported", schema[key]))?;
            return Ok(vec![Kind::Number(Numbers::with_step(step, valid))]);
        }
        "minimum" => (true, schema["exclusiveMinimum"] != true),
        "maximum" => (false, schema["exclusiveMaximum"] != true),
        _ => (key == "exclusiveMinimum", false),
    };
    let bound = Some(Bound { value, inclusive: inclusive == valid });
    let (low, high) = if is_low == valid { (bound, None) } else { (None, bound) };
    Ok(vec![Kind::Number(Numbers { low, high, ..Numbers::default() })])
}

/// The numbers before, between and after `sorted`.
fn between<'a, 'd>(sorted: impl Iterator<Item = &'d Decimal>) -> Vec<Kind<'a>> {
    let bounds = sorted.map(|value| Some(Bound { value: value.clone(), inclusive: false }));
    let bounds: Vec<_> = [None].into_iter().chain(bounds).chain([None]).collect();
    let gap = |ends: &[Option<Bound>]| {
        Kind::Number(Numbers { low: ends[0].clone(), high: ends[1].clone(), ..Numbers::default() })
    };
    bounds.windows(2).map(gap).collect()
}

/// For a keyword that begins with `min` or `max`. `None` if no count will do.
fn count(key: &str, value: &Value, valid: bool) -> Result<Option<Count>, String> {
    let bound = value.as_f64().filter(|bound| *bound >= 0.0 && bound.fract() == 0.0);
    let bound = (bound.ok_or(MISSHAPEN)? as u32).min(MAX_COUNT);
    Ok(match (key.starts_with("min"), valid) {
        (true, true) => Some(Count { min: bound, max: None }),
        (true, false) => bound.checked_sub(1).map(|max| Count { min: 0, max: Some(max) }),
        (false, true) => Some(Count { min: 0, max: Some(bound).filter(|&max| max < MAX_COUNT) }),
        (false, false) => Some(Count { min: bound + 1, max: None }),
    })
}

/// The objects that have all of `names` if `valid`, or else those that lack one.
fn with_names(names: &Value, valid: bool) -> Result<Vec<Object<'_>>, String> {
    let names = names.as_array().and_then(|names| names.iter().map(Value::as_str).collect());
    let names: Vec<_> = names.ok_or(MISSHAPEN)?;
    let member = |name| if valid { required(name, Conditions::new()) } else { absent(name) };
    Ok(all_or_any(names.into_iter().map(member), valid))
}

/// One object with all the `members` if `all`, or else an object for each.
fn all_or_any<'a>(
    members: impl Iterator<Item = Member<'a, Conditions>>,
    all: bool,
) -> Vec<Object<'a>> {
    let is_possible = |member: &Member<Conditions>| {
        !(member.is_required && member.value.contains(&Condition::NEVER))
    };
    match all {
        true => vec![Object::with(members)],
        false => members.filter(is_possible).map(|member| Object::with([member])).collect(),
    }
}

fn required(name: &str, value: Conditions) -> Member<'_, Conditions> {
    Member { name, value, is_required: true }
}

fn absent(name: &str) -> Member<'_, Conditions> {
    Member { name, value: [Condition::NEVER].into(), is_required: false }
}
