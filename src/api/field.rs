//! Reads a request's JSON so that every complaint names its field.
//!
//! A field that is never asked for is ignored, `null` is the same as absence, and a word from a closed
//! set may be in any letter case.

use std::{fmt::Display, ops::RangeInclusive};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::ApiError;

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    /// Such as `messages[2].content`.
    pub path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn get(&self, name: &str) -> Self {
        #[cfg(test)]
        super::tests::note_field(&self.path, name);
        let path = if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) };
        Self { value: &self.value[name], path }
    }

    /// The first of several spellings of one field that is present.
    pub fn first_of(&self, names: &[&str]) -> Self {
        let name = names.iter().find(|name| !self.value[**name].is_null());
        self.get(name.unwrap_or(&names[0]))
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn invalid(&self, complaint: impl Display) -> ApiError {
        ApiError::invalid(&self.path, complaint)
    }

    /// Fails if the field is absent.
    pub fn required(self) -> Result<Self, ApiError> {
        if self.is_absent() { Err(self.invalid("is required")) } else { Ok(self) }
    }

    pub fn text(&self) -> Result<Option<&'a str>, ApiError> {
        self.convert(Value::as_str, "a string")
    }

    pub fn required_text(&self) -> Result<&'a str, ApiError> {
        self.text()?.ok_or_else(|| self.invalid("is required"))
    }

    pub fn flag(&self) -> Result<Option<bool>, ApiError> {
        self.convert(Value::as_bool, "true or false")
    }

    /// Whether the field is `true`.
    pub fn is_set(&self) -> Result<bool, ApiError> {
        Ok(self.flag()?.unwrap_or(false))
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>, ApiError> {
        self.convert(Value::as_object, "an object")
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        let read = |value| f32::deserialize(value).ok().filter(|number| range.contains(number));
        self.convert(read, format_args!("a number from {} to {}", range.start(), range.end()))
    }

    pub fn integer<T>(&self, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: TryFrom<i128> + PartialOrd + Display,
    {
        let read = |value| T::try_from(whole(value)?).ok().filter(|number| range.contains(number));
        self.convert(read, format_args!("an integer from {} to {}", range.start(), range.end()))
    }

    /// One of a closed set of words, in any letter case.
    pub fn word<T: Copy>(&self, words: &[(&str, T)]) -> Result<Option<T>, ApiError> {
        let Some(text) = self.text()? else { return Ok(None) };
        let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|(_, meaning)| Some(*meaning)).ok_or_else(|| {
            let words: Vec<_> = words.iter().map(|(word, _)| *word).collect();
            self.invalid(format_args!("must be one of: {}", words.join(", ")))
        })
    }

    pub fn required_word<T: Copy>(&self, words: &[(&str, T)]) -> Result<T, ApiError> {
        self.word(words)?.ok_or_else(|| self.invalid("is required"))
    }

    /// Whether the field is this word.
    pub fn is(&self, word: &str) -> bool {
        self.value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(word))
    }

    /// The fields of an object that are not null. An absent one has none.
    pub fn present_fields(&self) -> Result<Map<String, Value>, ApiError> {
        let fields = self.object()?.into_iter().flatten().filter(|(_, value)| !value.is_null());
        Ok(fields.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    /// The items of an array. An absent one has none.
    pub fn items(&self) -> Result<impl ExactSizeIterator<Item = Self> + use<'a>, ApiError> {
        let items = self.convert(Value::as_array, "an array")?.map_or(&[][..], Vec::as_slice);
        let path = self.path.clone();
        let item = move |(index, value)| Self { value, path: format!("{path}[{index}]") };
        Ok(items.iter().enumerate().map(item))
    }

    /// The items of an array, or else the field as the only item.
    pub fn one_or_many(&self, most: usize) -> Result<Vec<Self>, ApiError> {
        match self.value {
            Value::Array(items) if items.len() > most => {
                Err(self.invalid(format_args!("may have at most {most} items")))
            }
            Value::Array(_) | Value::Null => Ok(self.items()?.collect()),
            _ => Ok(vec![self.clone()]),
        }
    }

    pub fn token_ids(&self, vocab: u32) -> Result<Vec<u32>, ApiError> {
        let items = self.convert(Value::as_array, "an array of token ids")?.into_iter().flatten();
        let id = |(index, value)| {
            let id = whole(value).and_then(|id| u32::try_from(id).ok()).filter(|&id| id < vocab);
            id.ok_or_else(|| {
                self.invalid(format_args!(
                    "must hold token ids below {vocab}; item {index} is not one"
                ))
            })
        };
        items.enumerate().map(id).collect()
    }

    /// Fails if any of the named fields asks for something. Proxies fill in empty defaults for
    /// fields that the client never sent, so those pass.
    pub fn refuse(&self, names: &[&str]) -> Result<(), ApiError> {
        let is_empty = |value: &Value| match value {
            Value::Null | Value::Bool(false) => true,
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.iter().all(Value::is_null),
            Value::Object(fields) => fields.is_empty(),
            Value::Bool(true) | Value::Number(_) => false,
        };
        match names.iter().find(|name| !is_empty(&self.value[**name])) {
            Some(name) => Err(self.get(name).invalid("is not supported")),
            None => Ok(()),
        }
    }

    /// Fails if any of the named fields switches off what Weir always does.
    pub fn refuse_false(&self, names: &[&str]) -> Result<(), ApiError> {
        match names.iter().find(|name| self.value[**name] == false) {
            Some(name) => Err(self.get(name).invalid("is not supported unless it is true")),
            None => Ok(()),
        }
    }

    fn convert<T>(
        &self,
        read: impl FnOnce(&'a Value) -> Option<T>,
        expected: impl Display,
    ) -> Result<Option<T>, ApiError> {
        if self.is_absent() {
            return Ok(None);
        }
        read(self.value).map(Some).ok_or_else(|| self.invalid(format_args!("must be {expected}")))
    }
}

/// An integer, also when it is written as `5.0`.
fn whole(value: &Value) -> Option<i128> {
    let number = value.as_number()?;
    number.as_i128().or_else(|| number.as_f64().filter(|n| n.fract() == 0.0).map(|n| n as i128))
}
