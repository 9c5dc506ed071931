//! Finds stop strings in text that arrives in pieces, at a cost that their length does not change.
//!
//! This is Knuth, Morris and Pratt's search. `aho-corasick` does not say how much of a pattern has
//! matched so far, which is what must be held back.

use std::{mem, sync::Arc};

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

pub struct Stops {
    strings: Arc<[StopString]>,
    keeps_stop: bool,
    /// For each string, how much of it the text ends with.
    progress: Vec<usize>,
    /// The tail of the text, which may be the start of a stop string.
    held: String,
    matched: Option<usize>,
}

impl Stops {
    pub fn new(strings: Arc<[StopString]>, keeps_stop: bool) -> Self {
        let progress = vec![0; strings.len()];
        Self { strings, keeps_stop, progress, held: String::new(), matched: None }
    }

    /// Returns the text that is now known to come before any stop. The stop that is complete first
    /// wins, as it would if the text came a byte at a time; of those that end together, the longest.
    pub fn push(&mut self, text: &str) -> String {
        let known_bytes = self.held.len();
        self.held.push_str(text);
        let ends = self.strings.iter().zip(&mut self.progress).enumerate();
        let ends = ends.filter_map(|(index, (stop, progress))| {
            let last = text.bytes().position(|byte| {
                *progress = stop.step(*progress, byte);
                *progress == stop.text.len()
            })?;
            let end = known_bytes + last + 1;
            Some((end, end - stop.text.len(), index))
        });
        if let Some((end, start, index)) = ends.min() {
            self.matched = Some(index);
            self.held.truncate(if self.keeps_stop { end } else { start });
            return self.flush();
        }
        let tail = self.progress.iter().max().unwrap_or(&0);
        let tail = self.held.split_off(self.held.len() - tail);
        mem::replace(&mut self.held, tail)
    }

    /// Gives out what was held back. No match spans this point.
    pub fn flush(&mut self) -> String {
        self.progress.fill(0);
        mem::take(&mut self.held)
    }

    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.strings[index].text.as_str())
    }
}
