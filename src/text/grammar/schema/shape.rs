//! A set of JSON values, as a union of shapes. A shape has values of one type.

use std::{collections::HashMap, mem::discriminant, rc::Rc};

use super::numbers::Numbers;
use crate::text::grammar::terms::{Term, Terms};

/// A condition on a value, by the number that [`Reader`](super::reader::Reader) gave a part of the schema.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Condition {
    /// Whether the value is valid under this schema.
    Valid(usize, bool),
    Equals(usize),
}

impl Condition {
    /// The schema `false`.
    pub const NEVER: Self = Self::Valid(0, true);
}

/// What an item or a member must meet. These are read only when needed, since schemas are recursive.
pub type Conditions = std::collections::BTreeSet<Condition>;

pub type Union<'a> = Vec<Shape<'a>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape<'a> {
    pub kind: Kind<'a>,
    /// Why the shape may have values that the schema does not. It never lacks one that the schema has.
    pub unenforced: Option<Rc<str>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Kind<'a> {
    /// `null`, `true` or `false`.
    Word(&'static str),
    Number(Numbers),
    String(Term),
    Array(Array),
    Object(Object<'a>),
}

/// How many items or members there may be.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Count {
    pub min: u32,
    pub max: Option<u32>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Array {
    pub prefix: Vec<Conditions>,
    pub rest: Conditions,
    pub count: Count,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Object<'a> {
    pub members: Vec<Member<'a, Conditions>>,
    /// Conditions on the values of all keys in a set, those of `members` included.
    pub by_key: Vec<(Term, Conditions)>,
    pub count: Count,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Member<'a, V> {
    pub name: &'a str,
    pub value: V,
    pub is_required: bool,
}

/// Every value.
pub fn everything<'a>() -> Union<'a> {
    let others = [
        Kind::Number(Numbers::default()),
        Kind::String(Term::ANY),
        Kind::Array(Array::default()),
        Kind::Object(Object::default()),
    ];
    exact(["null", "true", "false"].map(Kind::Word).into_iter().chain(others))
}

/// Every value whose type is not that of `kind`.
pub fn other_types<'a>(kind: &Kind<'a>) -> Union<'a> {
    everything()
        .into_iter()
        .filter(|other| discriminant(&other.kind) != discriminant(kind))
        .collect()
}

pub fn exact<'a>(kinds: impl IntoIterator<Item = Kind<'a>>) -> Union<'a> {
    kinds.into_iter().map(|kind| Shape { kind, unenforced: None }).collect()
}

/// `shapes`, standing in for a part of them that cannot be described.
pub fn widened<'a>(mut shapes: Union<'a>, why: &str) -> Union<'a> {
    let why = Rc::<str>::from(why);
    for shape in &mut shapes {
        shape.unenforced.get_or_insert_with(|| why.clone());
    }
    shapes
}

impl<'a> Shape<'a> {
    /// `None` if it is plain that no value has both shapes.
    pub fn intersection(&self, other: &Self, terms: &mut Terms) -> Option<Self> {
        let kind = match (&self.kind, &other.kind) {
            (Kind::Word(a), Kind::Word(b)) if a == b => Kind::Word(a),
            (Kind::Number(a), Kind::Number(b)) => Kind::Number(a.intersection(b)?),
            (Kind::String(a), Kind::String(b)) => {
                Kind::String(Some(terms.all(&[*a, *b])).filter(|&both| both != Term::NOTHING)?)
            }
            (Kind::Array(a), Kind::Array(b)) => Kind::Array(a.intersection(b)?),
            (Kind::Object(a), Kind::Object(b)) => Kind::Object(a.intersection(b)?),
            _ => return None,
        };
        Some(Self { kind, unenforced: self.unenforced.clone().or(other.unenforced.clone()) })
    }

    /// The fuel that it takes to copy or compare the shape.
    pub fn cost(&self) -> usize {
        let size = |conditions: &Conditions| conditions.len().max(1);
        match &self.kind {
            Kind::Number(Numbers { listed: Some(listed), .. }) => listed.len(),
            Kind::Number(numbers) => 1 + numbers.steps.len().pow(2),
            Kind::Array(array) => {
                1 + array.prefix.iter().chain([&array.rest]).map(size).sum::<usize>()
            }
            Kind::Object(Object { members, by_key, .. }) => {
                let values =
                    members.iter().map(|it| &it.value).chain(by_key.iter().map(|it| &it.1));
                1 + values.map(|value| 1 + size(value)).sum::<usize>()
            }
            _ => 1,
        }
    }
}

impl Count {
    fn intersection(self, other: Self) -> Option<Self> {
        let (min, max) = (self.min.max(other.min), self.max.into_iter().chain(other.max).min());
        max.is_none_or(|max| min <= max).then_some(Self { min, max })
    }
}

impl Array {
    fn intersection(&self, other: &Self) -> Option<Self> {
        let item = |at| {
            self.prefix.get(at).unwrap_or(&self.rest) | other.prefix.get(at).unwrap_or(&other.rest)
        };
        Some(Self {
            prefix: (0..self.prefix.len().max(other.prefix.len())).map(item).collect(),
            rest: &self.rest | &other.rest,
            count: self.count.intersection(other.count)?,
        })
    }
}

impl<'a> Object<'a> {
    /// A name may be among `members` more than once.
    pub fn with(members: impl IntoIterator<Item = Member<'a, Conditions>>) -> Self {
        let (mut merged, mut places) = (Vec::<Member<Conditions>>::new(), HashMap::new());
        for member in members {
            let place = *places.entry(member.name).or_insert(merged.len());
            match merged.get_mut(place) {
                Some(known) => {
                    known.value.extend(member.value);
                    known.is_required |= member.is_required;
                }
                None => merged.push(member),
            }
        }
        Self { members: merged, ..Self::default() }
    }

    fn intersection(&self, other: &Self) -> Option<Self> {
        Some(Self {
            by_key: [&self.by_key[..], &other.by_key].concat(),
            count: self.count.intersection(other.count)?,
            ..Self::with(self.members.iter().chain(&other.members).cloned())
        })
    }
}
