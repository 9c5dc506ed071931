//! JSON that is spelled only as fast as the client reads it.
//!
//! As a [`Value`], a logprob takes 20 to 80 times the memory of the number itself. A reply therefore
//! holds its long lists as iterators, and is written in pieces.

use std::{borrow::Cow, collections::VecDeque, mem};

use serde::Serialize;
use serde_json::Value;

/// What is ready together goes out in one write, up to about this size.
const PIECE_BYTES: usize = 32 << 10;

type Items = Box<dyn Iterator<Item = Json> + Send>;

pub enum Json {
    Value(Value),
    /// Text that is JSON already.
    Spelled(String),
    Object(Vec<(String, Json)>),
    List(Items),
    Later(Box<dyn FnOnce() -> Value + Send>),
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<Vec<Json>> for Json {
    /// A list without a lazy item stays a value, so a reply without any has a known length.
    fn from(items: Vec<Json>) -> Self {
        if !items.iter().all(|item| matches!(item, Self::Value(_))) {
            return Self::list(items.into_iter());
        }
        let value = |item| if let Self::Value(value) = item { Some(value) } else { None };
        Self::Value(items.into_iter().filter_map(value).collect())
    }
}

impl Json {
    pub fn list<T: Into<Self> + 'static>(items: impl Iterator<Item = T> + Send + 'static) -> Self {
        Self::List(Box::new(items.map(Into::into)))
    }

    /// Sets a field of an object.
    pub fn with(self, name: &str, field: impl Into<Self>) -> Self {
        let (mut fields, field) = match (self, field.into()) {
            (Self::Value(mut object), Self::Value(field)) => {
                object[name] = field;
                return Self::Value(object);
            }
            (Self::Value(Value::Object(fields)), field) => {
                (fields.into_iter().map(|(name, value)| (name, value.into())).collect(), field)
            }
            (Self::Object(fields), field) => (fields, field),
            _ => unreachable!("only an object has fields"),
        };
        match fields.iter_mut().find(|(known, _)| known == name) {
            Some((_, old)) => *old = field,
            None => fields.push((name.into(), field)),
        }
        Self::Object(fields)
    }
}

/// Text and JSON in order, of which about a piece has been spelled. It iterates over the pieces.
#[derive(Default)]
pub struct Pieces {
    bytes: Vec<u8>,
    /// Empty unless `bytes` has a whole piece.
    steps: VecDeque<Step>,
}

enum Step {
    Text(Cow<'static, str>),
    Json(Json),
    /// The items of a list after its first.
    Rest(Items),
}

impl Pieces {
    pub fn text(&mut self, text: impl Into<Cow<'static, str>>) {
        self.steps.push_back(Step::Text(text.into()));
        self.spell();
    }

    pub fn json(&mut self, json: Json) {
        self.steps.push_back(Step::Json(json));
        self.spell();
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= PIECE_BYTES
    }

    /// All of it, if all has been spelled.
    pub fn into_bytes(self) -> Result<Vec<u8>, Self> {
        if self.steps.is_empty() { Ok(self.bytes) } else { Err(self) }
    }

    fn spell(&mut self) {
        while !self.is_full()
            && let Some(step) = self.steps.pop_front()
        {
            match step {
                Step::Text(text) => self.bytes.extend_from_slice(text.as_bytes()),
                Step::Json(Json::Value(value)) => self.write(&value),
                Step::Json(Json::Spelled(text)) => self.bytes.extend_from_slice(text.as_bytes()),
                Step::Json(Json::Later(value)) => self.write(&value()),
                Step::Json(Json::Object(fields)) => {
                    self.bytes.push(b'{');
                    self.steps.push_front(Step::Text("}".into()));
                    for (index, (name, field)) in fields.into_iter().enumerate().rev() {
                        let (comma, name) = (if index == 0 { "" } else { "," }, Value::from(name));
                        self.steps.push_front(Step::Json(field));
                        self.steps.push_front(Step::Text(format!("{comma}{name}:").into()));
                    }
                }
                Step::Json(Json::List(items)) => {
                    self.bytes.push(b'[');
                    self.next_item(items, b"");
                }
                Step::Rest(items) => self.next_item(items, b","),
            }
        }
    }

    fn next_item(&mut self, mut items: Items, comma: &[u8]) {
        let Some(item) = items.next() else { return self.bytes.push(b']') };
        self.bytes.extend_from_slice(comma);
        self.steps.push_front(Step::Rest(items));
        self.steps.push_front(Step::Json(item));
    }

    fn write(&mut self, value: &impl Serialize) {
        serde_json::to_writer(&mut self.bytes, value).expect("JSON can be written to memory");
    }
}

impl Iterator for Pieces {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        let piece = mem::take(&mut self.bytes);
        self.spell();
        (!piece.is_empty()).then_some(piece)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_list_is_spelled_only_as_its_pieces_are_taken() {
        let spelled = Arc::new(AtomicUsize::new(0));
        let count = spelled.clone();
        let numbers = (0..50_000).map(move |_| json!(count.fetch_add(1, Relaxed)));
        let lazy = Json::from(json!({"a\"": 1, "numbers": null, "z": []}))
            .with("numbers", Json::list(numbers))
            .with("none", Json::list(std::iter::empty::<Value>()))
            .with("later", Json::Later(Box::new(|| json!("x"))));
        let mut pieces = Pieces::default();
        pieces.json(lazy);
        pieces.text("\n");
        assert!(spelled.load(Relaxed) < 10_000);

        let pieces: Vec<_> = pieces.collect();
        assert!(pieces.iter().all(|piece| piece.len() < PIECE_BYTES + 20));
        let numbers: Vec<_> = (0..50_000).collect();
        let whole = json!({"a\"": 1, "numbers": numbers, "z": [], "none": [], "later": "x"});
        assert_eq!(String::from_utf8(pieces.concat()).unwrap(), format!("{whole}\n"));
    }
}
