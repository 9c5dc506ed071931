//! Finds stop strings in text that arrives in pieces, at a cost that their length does not change.
//!
//! This is Knuth, Morris and Pratt's search. `aho-corasick` does not say how much of a pattern has
//! matched so far, which is what must be held back.

use std::{collections::VecDeque, mem, ops::Range, sync::Arc};

#[derive(Debug)]
pub struct StopString {
    text: String,
    /// For each start of `text`, by length, the longest shorter start that also ends it.
    fallback: Vec<usize>,
}

impl StopString {
    /// An empty string stops nothing.
    pub fn new(text: &str) -> Option<Self> {
        let mut stop = Self { text: text.into(), fallback: vec![0, 0] };
        for &byte in text.as_bytes().get(1..)? {
            stop.fallback.push(stop.step(stop.fallback[stop.fallback.len() - 1], byte));
        }
        Some(stop)
    }

    /// The bytes that have matched once `byte` follows `matched` of them.
    fn step(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.text.as_bytes()[matched] != byte {
            matched = self.fallback[matched];
        }
        matched + usize::from(self.text.as_bytes()[matched] == byte)
    }
}

/// The search for one stop string.
#[derive(Clone, Default)]
struct Search {
    read_bytes: usize,
    /// How much of the string the bytes that were read end with.
    matched_bytes: usize,
    /// Where in those bytes the spellings of hidden tokens are.
    hidden: VecDeque<Range<usize>>,
}

impl Search {
    /// Reads `text` up to the end of a match, and returns the length of that part of it.
    fn read(&mut self, stop: &StopString, text: &str) -> Option<usize> {
        let last = text.bytes().position(|byte| {
            self.read_bytes += 1;
            self.matched_bytes = stop.step(self.matched_bytes, byte);
            self.matched_bytes == stop.text.len()
        });
        let start = self.read_bytes - self.matched_bytes;
        while self.hidden.pop_front_if(|span| span.end <= start).is_some() {}
        last.map(|last| last + 1)
    }

    /// The matched bytes that are part of the text.
    fn shown_bytes(&self) -> usize {
        let start = self.read_bytes - self.matched_bytes;
        let overlap = |span: &Range<usize>| span.end.min(self.read_bytes) - span.start.max(start);
        self.matched_bytes - self.hidden.iter().map(overlap).sum::<usize>()
    }
}

pub struct Stops {
    strings: Arc<[StopString]>,
    keeps_stop: bool,
    /// One for each string.
    searches: Vec<Search>,
    /// The tail of the text, which may be the start of a stop string.
    held: String,
    matched: Option<usize>,
}

impl Stops {
    pub fn new(strings: Arc<[StopString]>, keeps_stop: bool) -> Self {
        let searches = vec![Search::default(); strings.len()];
        Self { strings, keeps_stop, searches, held: String::new(), matched: None }
    }

    /// Returns the text that is now known to come before any stop. The stop that is complete first
    /// wins, as it would if the text came a byte at a time; of those that end together, the longest.
    pub fn push(&mut self, text: &str) -> String {
        let known_bytes = self.held.len();
        self.held.push_str(text);
        self.search(|stop, search| Some(known_bytes + search.read(stop, text)?))
    }

    /// Whether a stop string has the whole of a token's `spelling` in it.
    pub fn mention(&self, spelling: &str) -> bool {
        !spelling.is_empty() && self.strings.iter().any(|stop| stop.text.contains(spelling))
    }

    /// As [`Stops::push`], for a special token that is left out of the text. Only the strings that
    /// mention it see it, so that "end" does not stop at `<|end_header|>`.
    pub fn push_hidden(&mut self, spelling: &str) -> String {
        let end = self.held.len();
        self.search(|stop, search| {
            stop.text.contains(spelling).then_some(())?;
            search.hidden.push_back(search.read_bytes..search.read_bytes + spelling.len());
            search.read(stop, spelling).map(|_| end)
        })
    }

    /// `read` advances one search, and says where in the held text its match ends.
    fn search(&mut self, read: impl Fn(&StopString, &mut Search) -> Option<usize>) -> String {
        let ends = self.strings.iter().zip(&mut self.searches).enumerate();
        let ends = ends.filter_map(|(index, (stop, search))| {
            let end = read(stop, search)?;
            Some((end, end - search.shown_bytes(), index))
        });
        if let Some((end, start, index)) = ends.min() {
            self.matched = Some(index);
            self.held.truncate(if self.keeps_stop { end } else { start });
            return self.flush();
        }
        let tail = self.searches.iter().map(Search::shown_bytes).max().unwrap_or(0);
        let tail = self.held.split_off(self.held.len() - tail);
        mem::replace(&mut self.held, tail)
    }

    /// Gives out what was held back. No match spans this point.
    pub fn flush(&mut self) -> String {
        self.searches.fill(Search::default());
        mem::take(&mut self.held)
    }

    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.strings[index].text.as_str())
    }
}
