//! Finds stop strings in text that arrives in pieces.

use std::{mem, sync::Arc};

pub struct Stops {
    strings: Arc<[String]>,
    keeps_stop: bool,
    /// The tail of the text, which may be the start of a stop string.
    held: String,
    matched: Option<usize>,
}

impl Stops {
    pub fn new(strings: Arc<[String]>, keeps_stop: bool) -> Self {
        Self { strings, keeps_stop, held: String::new(), matched: None }
    }

    /// Returns the text that is now known to come before any stop. The stop that is complete first
    /// wins, as it would if the text came a byte at a time; of those that end together, the longest.
    pub fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        let found = self.strings.iter().enumerate().filter_map(|(index, stop)| {
            self.held.find(stop.as_str()).map(|start| (start + stop.len(), start, index))
        });
        if let Some((end, start, index)) = found.min() {
            self.matched = Some(index);
            self.held.truncate(if self.keeps_stop { end } else { start });
            return self.flush();
        }
        let tail = self.strings.iter().map(|stop| overlap(&self.held, stop)).max().unwrap_or(0);
        let tail = self.held.split_off(self.held.len() - tail);
        mem::replace(&mut self.held, tail)
    }

    pub fn flush(&mut self) -> String {
        mem::take(&mut self.held)
    }

    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.strings[index].as_str())
    }
}

/// The length of the longest end of `text` that is a start of `pattern`.
pub fn overlap(text: &str, pattern: &str) -> usize {
    let longest = text.len().min(pattern.len());
    (1..=longest).rfind(|&len| text.as_bytes().ends_with(&pattern.as_bytes()[..len])).unwrap_or(0)
}
