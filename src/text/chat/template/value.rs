//! Python's values, as far as a template can have them.

use std::{
    cmp::Ordering,
    hash::{Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use indexmap::IndexMap;

use super::{Author, Error, Result, Text, scope::Context, text::bounded};

pub type Dict = IndexMap<Value, Value>;
type Attributes = Box<dyn Fn(&str) -> Option<Value> + Send + Sync>;
pub type Function = Arc<dyn Fn(&mut Context, Args) -> Result<Value> + Send + Sync>;

#[derive(Clone)]
pub enum Value {
    Undefined(Missing),
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(Arc<Text>),
    Seq(Kind, Arc<[Value]>),
    Dict(Arc<Dict>),
    /// A namespace, a cycler or `loop`.
    Object(Arc<Object>),
    Function(Function),
}

/// What was sought in vain, for the error if it is used.
#[derive(Clone)]
pub enum Missing {
    Variable(Arc<Value>),
    Item(Arc<Value>),
    Unnamed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    List,
    Tuple,
    /// The pair that `groupby` gives, whose parts are also called `grouper` and `list`.
    Group,
    /// Of a dict's keys, values or items.
    View(&'static str),
    /// What `map` and `select` give. It is true even if it is empty.
    Generator,
}

pub enum Object {
    Namespace(Mutex<Dict>),
    /// Computes its attributes, and may be called.
    Computed(Attributes, Option<Function>),
}

#[derive(Clone, Default)]
pub struct Args {
    pub positional: Vec<Value>,
    pub named: Dict,
}

pub const UNDEFINED: Value = Value::Undefined(Missing::Unnamed);

impl Value {
    pub fn from_json(json: &serde_json::Value, author: Author) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::None,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => match number.as_i128() {
                Some(integer) => Self::Int(integer),
                None => Self::Float(number.as_f64().unwrap_or(f64::NAN)),
            },
            Json::String(string) => Text::new(string, author).into(),
            Json::Array(items) => items.iter().map(|item| Self::from_json(item, author)).collect(),
            Json::Object(fields) => Self::fields(fields, author).into(),
        }
    }

    pub fn fields(fields: &serde_json::Map<String, serde_json::Value>, author: Author) -> Dict {
        let field = |(name, item): (&String, _)| {
            (Text::new(name, author).into(), Self::from_json(item, author))
        };
        fields.iter().map(field).collect()
    }

    pub fn dict<const N: usize>(fields: [(&str, Self); N]) -> Dict {
        fields.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    pub(super) fn function(
        call: impl Fn(&mut Context, Args) -> Result<Self> + Send + Sync + 'static,
    ) -> Self {
        Self::Function(Arc::new(call))
    }

    pub(super) fn tuple<const N: usize>(items: [Self; N]) -> Self {
        Self::Seq(Kind::Tuple, Arc::new(items))
    }

    pub(super) fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined(_))
    }

    pub(super) fn is_true(&self) -> bool {
        match self {
            Self::Undefined(_) | Self::None => false,
            Self::Bool(flag) => *flag,
            Self::Int(integer) => *integer != 0,
            Self::Float(float) => *float != 0.0,
            Self::Str(text) => !text.is_empty(),
            Self::Seq(kind, items) => *kind == Kind::Generator || !items.is_empty(),
            Self::Dict(dict) => !dict.is_empty(),
            Self::Object(_) | Self::Function(_) => true,
        }
    }

    /// An optional argument, unless it was left out or is `None`.
    pub(super) fn given(&self) -> Option<&Self> {
        (!matches!(self, Self::Undefined(_) | Self::None)).then_some(self)
    }

    pub(super) fn as_int(&self) -> Option<i128> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(integer) => Some(integer),
            _ => None,
        }
    }

    pub(super) fn as_float(&self) -> Option<f64> {
        if let Self::Float(float) = *self { Some(float) } else { Some(self.as_int()? as f64) }
    }

    pub(super) fn int(&self) -> Result<i128> {
        self.as_int().ok_or_else(|| self.is_not("an integer"))
    }

    pub(super) fn int_or(&self, default: i128) -> Result<i128> {
        self.given().map_or(Ok(default), Self::int)
    }

    pub(super) fn text(&self) -> Result<&Text> {
        if let Self::Str(text) = self { Ok(text) } else { Err(self.is_not("a string")) }
    }

    pub(super) fn optional_str(&self) -> Result<Option<&str>> {
        self.given().map(|value| Ok(&**value.text()?)).transpose()
    }

    /// What a loop over this value sees. Jinja refuses `None`, which `tools` and `documents` often are.
    pub(super) fn items(&self) -> Result<Arc<[Self]>> {
        Ok(match self {
            Self::Undefined(_) | Self::None => Arc::default(),
            Self::Str(text) => {
                bounded(text.letters())?.into_iter().map(|c| text.part(c).into()).collect()
            }
            Self::Seq(_, items) => items.clone(),
            Self::Dict(dict) => dict.keys().cloned().collect(),
            _ => return Err(self.is_not("iterable")),
        })
    }

    pub(super) fn order(&self, other: &Self) -> Result<Option<Ordering>> {
        Ok(match (self, other) {
            (Self::Str(a), Self::Str(b)) => Some(a[..].cmp(&b[..])),
            (Self::Int(a), Self::Int(b)) => Some(a.cmp(b)),
            (Self::Seq(_, a), Self::Seq(_, b)) => {
                match a.iter().zip(b.iter()).find(|(a, b)| a != b) {
                    Some((a, b)) => a.order(b)?,
                    None => Some(a.len().cmp(&b.len())),
                }
            }
            _ => match self.as_float().zip(other.as_float()) {
                Some((a, b)) => a.partial_cmp(&b),
                None => return Err(self.mismatch("compare", other)),
            },
        })
    }

    fn type_name(&self) -> &'static str {
        match self {
            Self::Undefined(_) => "an undefined value",
            Self::None => "None",
            Self::Bool(_) => "a boolean",
            Self::Int(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Str(_) => "a string",
            Self::Seq(Kind::Tuple, _) => "a tuple",
            Self::Seq(..) => "a list",
            Self::Dict(_) => "a dict",
            Self::Object(_) => "an object",
            Self::Function(_) => "a function",
        }
    }

    /// The error for a value that is not what is `needed`.
    pub(super) fn is_not(&self, needed: &str) -> Error {
        let (name, blames_input) = match self {
            // A request may set any variable, but these two should come from the tokenizer.
            Self::Undefined(Missing::Variable(name)) => {
                (name, !matches!(&**name.to_text(), "bos_token" | "eos_token"))
            }
            Self::Undefined(Missing::Item(key)) => (key, key.as_int().is_some()),
            _ => {
                let error = Error::new(format!("{} is not {needed}", self.type_name()));
                return error.blaming_input(self.is_undefined());
            }
        };
        Error::new(format!("{} is undefined", &*name.repr())).blaming_input(blames_input)
    }

    pub(super) fn mismatch(&self, verb: &str, other: &Self) -> Error {
        match [self, other].into_iter().find(|value| value.is_undefined()) {
            Some(undefined) => undefined.is_not("an operand"),
            None => {
                Error::new(format!("cannot {verb} {} and {}", self.type_name(), other.type_name()))
            }
        }
    }
}

/// Python's `==`, in which a string's authors play no part.
impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Undefined(_), Self::Undefined(_)) | (Self::None, Self::None) => true,
            (Self::Str(a), Self::Str(b)) => a[..] == b[..],
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Seq(kind, a), Self::Seq(other_kind, b)) => kind == other_kind && a == b,
            (Self::Dict(a), Self::Dict(b)) => a == b,
            (Self::Object(a), Self::Object(b)) => Arc::ptr_eq(a, b),
            _ => self.as_float().is_some_and(|a| Some(a) == other.as_float()),
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Str(text) => str::hash(text, state),
            Self::Seq(_, items) => items.hash(state),
            // Adding zero gives both zeros the same bits.
            _ => self.as_float().map(|float| (float + 0.0).to_bits()).hash(state),
        }
    }
}

impl From<Text> for Value {
    fn from(text: Text) -> Self {
        Self::Str(Arc::new(text))
    }
}

/// Not for the client's text.
impl From<&str> for Value {
    fn from(string: &str) -> Self {
        Text::new(string, Author::Template).into()
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Int(count as i128)
    }
}

impl From<Dict> for Value {
    fn from(dict: Dict) -> Self {
        Self::Dict(Arc::new(dict))
    }
}

impl FromIterator<Value> for Value {
    fn from_iter<I: IntoIterator<Item = Self>>(items: I) -> Self {
        Self::Seq(Kind::List, items.into_iter().collect())
    }
}

impl Args {
    /// The arguments of a function with these parameters. One that is left out is undefined.
    pub fn bind<const N: usize>(mut self, names: [&str; N]) -> Result<[Value; N]> {
        let mut positional = std::mem::take(&mut self.positional).into_iter();
        let values = names.map(|name| positional.next().unwrap_or_else(|| self.take(name)));
        self.positional.extend(positional);
        self.finish().map(|()| values)
    }

    pub fn take(&mut self, name: &str) -> Value {
        let at = self.named.keys().position(|key| key.text().is_ok_and(|key| &**key == name));
        at.and_then(|at| self.named.shift_remove_index(at)).map_or(UNDEFINED, |(_, value)| value)
    }

    /// Fails if any argument is left over.
    pub fn finish(&self) -> Result<()> {
        match self.named.keys().next() {
            Some(name) => Err(Error::new(format!("unexpected argument `{}`", &**name.to_text()))),
            None if self.positional.is_empty() => Ok(()),
            None => Err(Error::new("too many arguments")),
        }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
