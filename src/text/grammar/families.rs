//! Lets the choices of one request share lexers.
//!
//! A lexer holds nearly all of a matcher's memory, and grows as it is used. It also has the lock and
//! the limits under which masks are computed, so it is never shared between requests.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, Weak},
};

use blake3::Hash;
use llguidance::Matcher;

use super::lock;

/// Each lexer computes one mask at a time, so a family has several, unless its grammar is large.
const MAX_LEXERS: usize = 8;
const MAX_GRAMMAR_BYTES: usize = 256 << 10;

/// By [`Grammar::family`](crate::request::Grammar::family), and the hash of the rules.
#[derive(Default)]
pub struct Families(Mutex<HashMap<(u64, Hash), Weak<Family>>>);

/// A matcher at its start for each lexer, the next to be shared first.
#[derive(Default)]
pub struct Family(Mutex<VecDeque<Matcher>>);

impl Families {
    /// The family lasts while any of its constraints does.
    pub fn join(&self, id: u64, rules: Hash) -> Arc<Family> {
        let mut families = lock(&self.0);
        families.get(&(id, rules)).and_then(Weak::upgrade).unwrap_or_else(|| {
            let family = Arc::default();
            families.retain(|_, family| family.strong_count() > 0);
            families.insert((id, rules), Arc::downgrade(&family));
            family
        })
    }
}

impl Family {
    /// A matcher for one more choice. `compiled` gives the one that all requests copy.
    pub fn matcher(
        &self,
        grammar_bytes: usize,
        compiled: impl FnOnce() -> Result<Matcher, String>,
    ) -> Result<Matcher, String> {
        let mut lexers = lock(&self.0);
        if lexers.len() < (MAX_GRAMMAR_BYTES / grammar_bytes.max(1)).clamp(1, MAX_LEXERS) {
            // A plain clone shares its lexer.
            lexers.push_front(compiled()?.deep_clone());
        }
        let matcher = lexers[0].clone();
        lexers.rotate_left(1);
        Ok(matcher)
    }
}
