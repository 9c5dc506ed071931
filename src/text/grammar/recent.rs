//! An LRU cache keyed by a grammar's text.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
};

const MAX_ENTRIES: usize = 32;

/// A value's size follows that of its grammar. The newest is kept whatever its size.
const MAX_GRAMMAR_BYTES: usize = 2 << 20;

/// The most recently used entry is the first.
pub struct Recent<V>(Mutex<VecDeque<(String, V)>>);

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V> Recent<V> {
    pub fn get(&self, grammar: &str, copy: impl FnOnce(&V) -> V) -> Option<V> {
        let mut entries = self.lock();
        let place = entries.iter().position(|(known, _)| known == grammar)?;
        let entry = entries.remove(place)?;
        let value = copy(&entry.1);
        entries.push_front(entry);
        Some(value)
    }

    pub fn insert(&self, grammar: &str, value: V) {
        let mut entries = self.lock();
        entries.retain(|(known, _)| known != grammar);
        let mut bytes = grammar.len();
        let fitting = entries.iter().take(MAX_ENTRIES - 1).take_while(|(known, _)| {
            bytes += known.len();
            bytes <= MAX_GRAMMAR_BYTES
        });
        let fitting = fitting.count();
        entries.truncate(fitting);
        entries.push_front((grammar.into(), value));
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(String, V)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_go_when_there_are_too_many_entries_or_bytes() {
        let recent = Recent::default();
        let get = |grammar: &str| recent.get(grammar, usize::clone);
        for number in 0..=MAX_ENTRIES {
            recent.insert(&number.to_string(), number);
            assert_eq!(get("0"), Some(0));
        }
        assert_eq!([get("1"), get("2")], [None, Some(2)]);
        let large = "x".repeat(MAX_GRAMMAR_BYTES + 1);
        recent.insert(&large, 7);
        assert_eq!([get("0"), get(&large)], [None, Some(7)]);
    }
}
