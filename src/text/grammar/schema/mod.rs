//! Turns a JSON schema into a graph of the values that it allows.
//!
//! llguidance's own compiler is not used, because it allows less than a schema does: one order of
//! keys, one spelling of a bounded number and few escapes. A model that meant anything else would
//! silently write a different value.

mod assertions;
mod decimal;
mod formats;
mod numbers;
mod numerals;
mod reader;
mod references;
mod shape;

use std::{collections::HashMap, rc::Rc, sync::LazyLock};

use serde_json::{Value, json};

pub use self::shape::{Count, Member};
use self::{
    decimal::Decimal,
    numbers::Numbers,
    reader::Reader,
    shape::{Condition, Conditions, Kind, Shape},
};
use super::{
    limits::MAX_MEMBERS,
    terms::{Term, Terms},
};

/// How many sets of undeclared keys, each with its own conditions, one object may have.
const MAX_KEY_SETS: usize = 16;

static OBJECT: LazyLock<Value> = LazyLock::new(|| json!({"type": "object"}));

/// A set of values, by its place in [`Graph::nodes`].
pub type NodeId = usize;

/// The node that has every value.
pub const ANY_VALUE: NodeId = 0;

pub struct Graph<'a> {
    /// The forms of each node's values. Every form can be completed, so a model is never left
    /// without a next token. A node that the root does not lead to has none.
    pub nodes: Vec<Vec<Form<'a>>>,
    pub root: NodeId,
    /// Why the graph may have values that the schema does not. It has all that the schema has.
    pub unenforced: Option<Rc<str>>,
}

pub enum Form<'a> {
    /// The text of a number, `null`, `true` or `false`.
    Scalar(Term),
    /// The value of a string, which is yet to be spelled.
    String(Term),
    Array(Array),
    Object(Object<'a>),
}

pub struct Array {
    pub prefix: Vec<NodeId>,
    pub rest: Option<NodeId>,
    pub count: Count,
}

pub struct Object<'a> {
    pub members: Vec<Member<'a, NodeId>>,
    /// Sets of other keys, which do not overlap, each with its values.
    pub extras: Vec<(Term, NodeId)>,
    /// Other keys are allowed only because the schema does not mention them.
    pub is_open_by_default: bool,
    pub count: Count,
}

impl<'a> Graph<'a> {
    /// With `is_object`, the root has only the objects that `schema` allows. With `strict`, it has
    /// no number that is too long to be checked.
    pub fn new(
        schema: &'a Value,
        is_object: bool,
        strict: bool,
        terms: &mut Terms,
    ) -> Result<Self, String> {
        let reader = Reader::new(schema, terms);
        let mut builder = Builder { reader, strict, queue: Vec::new(), ids: HashMap::new() };
        builder.node(Conditions::new());
        let mut root = builder.reader.condition(schema, true);
        if is_object {
            root.extend(builder.reader.condition(&OBJECT, true));
        }
        let root = builder.node(root);
        let mut drafts = Vec::new();
        while let Some(conditions) = builder.queue.get(drafts.len()).cloned() {
            let shapes = builder.reader.meeting(&conditions);
            let is_alone = drafts.len() == root && shapes.len() == 1;
            drafts.push(shapes.into_iter().filter_map(|it| builder.draft(it, is_alone)).collect());
            builder.reader.terms.fuel.check()?;
        }
        if let Some(why) = builder.reader.malformed {
            return Err(why);
        }
        let graph = Self::pruned(drafts, root);
        match graph.nodes[root].is_empty() {
            true => Err(format!("it allows no {}", if is_object { "object" } else { "value" })),
            false => Ok(graph),
        }
    }

    fn pruned(mut drafts: Vec<Vec<Draft<'a>>>, root: NodeId) -> Self {
        let mut has_values = vec![false; drafts.len()];
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            // A node mostly comes before those inside it.
            for (node, forms) in drafts.iter().enumerate().rev() {
                if !has_values[node] && forms.iter().any(|(form, _)| form.is_possible(&has_values))
                {
                    (has_values[node], has_changed) = (true, true);
                }
            }
        }
        let nodes = drafts.iter().map(|_| Vec::new()).collect();
        let mut graph = Self { nodes, root, unenforced: None };
        let mut unvisited = vec![ANY_VALUE, root];
        while let Some(node) = unvisited.pop() {
            for (mut form, unenforced) in std::mem::take(&mut drafts[node]) {
                if form.is_possible(&has_values) {
                    unvisited.extend(form.keep_possible_parts(&has_values));
                    graph.unenforced = graph.unenforced.or(unenforced);
                    graph.nodes[node].push(form);
                }
            }
        }
        graph
    }
}

impl Form<'_> {
    fn is_possible(&self, has_values: &[bool]) -> bool {
        match self {
            Self::Scalar(_) | Self::String(_) => true,
            Self::Array(Array { prefix, rest, count }) => {
                prefix.iter().chain(rest).take(count.min as usize).all(|&item| has_values[item])
            }
            Self::Object(Object { members, extras, count, .. }) => {
                let required = || members.iter().filter(|member| member.is_required);
                let possible = members.iter().filter(|member| has_values[member.value]).count();
                required().all(|member| has_values[member.value])
                    && count.max.is_none_or(|max| required().count() <= max as usize)
                    && (possible >= count.min as usize || extras.iter().any(|e| has_values[e.1]))
            }
        }
    }

    /// Drops the optional parts that can have no value, and returns the others.
    fn keep_possible_parts(&mut self, has_values: &[bool]) -> Vec<NodeId> {
        match self {
            Self::Scalar(_) | Self::String(_) => Vec::new(),
            Self::Array(Array { prefix, rest, count }) => {
                let items = prefix.iter().chain(&*rest).take_while(|&&item| has_values[item]);
                let kept = items.take(count.max.map_or(usize::MAX, |max| max as usize)).count();
                *rest = rest.filter(|_| kept > prefix.len());
                prefix.truncate(kept);
                prefix.iter().chain(&*rest).copied().collect()
            }
            Self::Object(Object { members, extras, count, .. }) => {
                let required = members.iter().filter(|member| member.is_required).count();
                let is_full = count.max == Some(required as u32);
                members.retain(|it| it.is_required || (has_values[it.value] && !is_full));
                extras.retain(|&(_, value)| has_values[value] && !is_full);
                members.iter().map(|it| it.value).chain(extras.iter().map(|it| it.1)).collect()
            }
        }
    }
}

/// A form that may yet prove impossible, and why it is wider than its schema.
type Draft<'a> = (Form<'a>, Option<Rc<str>>);

struct Builder<'a, 't> {
    reader: Reader<'a, 't>,
    strict: bool,
    /// The conditions of each node.
    queue: Vec<Conditions>,
    ids: HashMap<Conditions, NodeId>,
}

impl<'a> Builder<'a, '_> {
    fn node(&mut self, conditions: Conditions) -> NodeId {
        self.reader.terms.fuel.spend(10 + conditions.len());
        *self.ids.entry(conditions).or_insert_with_key(|conditions| {
            self.queue.push(conditions.clone());
            self.queue.len() - 1
        })
    }

    /// `is_alone` says that the shape is the root's only one.
    fn draft(
        &mut self,
        Shape { kind, mut unenforced }: Shape<'a>,
        is_alone: bool,
    ) -> Option<Draft<'a>> {
        let (terms, strict) = (&mut *self.reader.terms, self.strict);
        terms.fuel.check().ok()?;
        let mut widen = |why: &str| _ = unenforced.get_or_insert_with(|| why.into());
        let mut checked = |terms: &mut Terms, term, wider| match terms.is_empty(term) {
            Some(is_empty) => (!is_empty).then_some(term),
            None => {
                widen("the conditions on one value are too complex together");
                Some(wider)
            }
        };
        let form = match kind {
            Kind::Word(word) => Form::Scalar(terms.text(word)),
            // No mark follows this number, so a model would go on from `4` to `4.000` instead of ending.
            // Among several, it needs every spelling, or `1e2` would end as `1`.
            Kind::Number(Numbers { listed: Some(listed), .. }) if is_alone && listed.len() == 1 => {
                Form::Scalar(terms.listed(listed.iter().map(Decimal::plain).collect()))
            }
            Kind::Number(numbers) => {
                let term = terms.remembered(format!("{strict}{numbers:?}"), |terms| {
                    Ok(numbers.term(strict, terms))
                });
                let (term, any) = (term.ok()?, numerals::any_number(terms));
                // Bounds alone are known to have a number between them.
                Form::Scalar(if numbers.steps.is_empty() {
                    term
                } else {
                    checked(terms, term, any)?
                })
            }
            Kind::String(term) => Form::String(checked(terms, term, Term::ANY)?),
            Kind::Array(shape::Array { prefix, rest, count }) => {
                let prefix = prefix.into_iter().map(|item| self.node(item)).collect();
                Form::Array(Array { prefix, rest: Some(self.node(rest)), count })
            }
            Kind::Object(mut object) => {
                if object.members.len() > MAX_MEMBERS {
                    widen(&format!("an object has over {MAX_MEMBERS} properties"));
                    object = shape::Object::default();
                }
                let extras = self.extras(&object).unwrap_or_else(|others| {
                    widen("the conditions on an object's keys are too complex together");
                    vec![(others, ANY_VALUE)]
                });
                let conditions = self.reader.member_conditions(&object);
                let members = object.members.iter().zip(conditions).map(|(member, conditions)| {
                    let Member { name, is_required, .. } = *member;
                    Member { name, value: self.node(conditions), is_required }
                });
                let (is_open_by_default, count) = (object.by_key.is_empty(), object.count);
                Form::Object(Object {
                    members: members.collect(),
                    extras,
                    is_open_by_default,
                    count,
                })
            }
        };
        Some((form, unenforced))
    }

    /// Divides the keys that are not members by the conditions on their values. If that is too
    /// complex, the error is those keys.
    fn extras(&mut self, object: &shape::Object) -> Result<Vec<(Term, NodeId)>, Term> {
        let terms = &mut *self.reader.terms;
        let names = terms.listed(object.members.iter().map(|member| member.name.into()).collect());
        let others = terms.not(names);
        let mut sets = vec![(others, Conditions::new())];
        for (keys, more) in object.by_key.iter().filter(|(_, more)| !more.is_empty()) {
            let outside = terms.not(*keys);
            for (set, conditions) in std::mem::take(&mut sets) {
                for (keys, conditions) in [(*keys, &conditions | more), (outside, conditions)] {
                    let part = terms.all(&[set, keys]);
                    if !conditions.contains(&Condition::NEVER)
                        && !terms.is_empty(part).ok_or(others)?
                    {
                        sets.push((part, conditions));
                    }
                }
            }
            if sets.len() > MAX_KEY_SETS {
                return Err(others);
            }
        }
        Ok(sets.into_iter().map(|(keys, conditions)| (keys, self.node(conditions))).collect())
    }
}
