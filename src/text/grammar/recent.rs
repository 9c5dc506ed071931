//! An LRU cache in which callers that want the same value at once share the work of making it.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use blake3::Hash;

use super::lock;

const MAX_ENTRIES: usize = 32;

/// A compiled grammar can take 60 times the size of its text. The newest is kept whatever its size.
const MAX_GRAMMAR_BYTES: usize = 512 << 10;

/// The most recently used entry is the first.
pub struct Recent<V>(Mutex<VecDeque<Entry<V>>>);

struct Entry<V> {
    key: Hash,
    /// `None` until the value is made.
    grammar_bytes: Option<usize>,
    /// Locked while the value is made, and shared with those who wait for it.
    value: Arc<Mutex<Option<V>>>,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V: Clone> Recent<V> {
    /// Whether the value can be had without waiting.
    pub fn has(&self, key: Hash) -> bool {
        lock(&self.0).iter().any(|entry| entry.key == key && entry.grammar_bytes.is_some())
    }

    /// `make` gives the value and the size of its grammar.
    pub fn get_or_make(&self, key: Hash, make: impl FnOnce() -> (V, usize)) -> V {
        let shared = {
            let mut entries = lock(&self.0);
            let known = entries.iter().position(|entry| entry.key == key);
            let new = || Entry { key, grammar_bytes: None, value: Arc::default() };
            let entry = known.and_then(|place| entries.remove(place)).unwrap_or_else(new);
            let shared = entry.value.clone();
            entries.push_front(entry);
            shared
        };
        let mut value = lock(&shared);
        let made = value.get_or_insert_with(|| {
            let (value, grammar_bytes) = make();
            self.make_room(key, grammar_bytes);
            value
        });
        made.clone()
    }

    fn make_room(&self, key: Hash, grammar_bytes: usize) {
        let (mut count, mut bytes) = (1, grammar_bytes);
        lock(&self.0).retain_mut(|entry| {
            if entry.key == key {
                entry.grammar_bytes = Some(grammar_bytes);
                return true;
            }
            let is_awaited = Arc::strong_count(&entry.value) > 1;
            (count, bytes) = (count + 1, bytes + entry.grammar_bytes.unwrap_or(0));
            is_awaited || (count <= MAX_ENTRIES && bytes <= MAX_GRAMMAR_BYTES)
        });
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering::SeqCst},
        thread,
    };

    use super::*;

    fn key(number: usize) -> Hash {
        blake3::hash(&number.to_le_bytes())
    }

    #[test]
    fn the_least_recently_used_go_when_there_are_too_many_entries_or_bytes() {
        let recent = Recent::default();
        let is_kept = |number| recent.get_or_make(key(number), || (false, 1));
        for number in 0..=MAX_ENTRIES {
            recent.get_or_make(key(number), || (true, 1));
            assert!(is_kept(0));
        }
        assert_eq!([is_kept(2), is_kept(1)], [true, false]);
        recent.get_or_make(key(99), || (true, MAX_GRAMMAR_BYTES + 1));
        assert_eq!([is_kept(99), is_kept(0)], [true, false]);
    }

    #[test]
    fn callers_that_come_together_share_one_making_even_through_a_flood_of_others() {
        const CALLERS: usize = 8;
        let (recent, makings) = (Recent::default(), AtomicUsize::new(0));
        let callers = || lock(&recent.0).front().map(|entry| Arc::strong_count(&entry.value) - 1);
        let make = || {
            while makings.load(SeqCst) == 0 && callers() != Some(CALLERS) {
                thread::yield_now();
            }
            (1..=2 * MAX_ENTRIES).for_each(|other| _ = recent.get_or_make(key(other), || (9, 1)));
            (makings.fetch_add(1, SeqCst), 1)
        };
        thread::scope(|scope| {
            for _ in 0..CALLERS {
                scope.spawn(|| assert_eq!(recent.get_or_make(key(0), make), 0));
            }
        });
        assert_eq!(recent.get_or_make(key(0), make), 0);
    }
}
