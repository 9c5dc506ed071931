//! A string that knows which of its parts the client wrote.

use std::ops::{Deref, Range};

use super::{Error, Result};

/// The longest string or list that repeating or splitting may make, since a client can choose the size.
const MAX_LENGTH: usize = 1 << 20;

/// No context holds this much. A client can have a long variable written once for each of many messages.
const MAX_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    /// The template, the tokenizer's files or Weir.
    Template,
    Client,
}

#[derive(Clone, Debug, Default)]
pub struct Text {
    string: String,
    /// In bytes, in order and apart.
    clients: Vec<Range<usize>>,
    /// Jinja's `Markup`, which escapes any other string that is added to it.
    pub(super) is_markup: bool,
}

impl Text {
    pub fn new(string: &str, author: Author) -> Self {
        let mut text = Self::default();
        text.write(string, author);
        text
    }

    pub fn client_ranges(&self) -> &[Range<usize>] {
        &self.clients
    }

    /// Who answers for a string that is derived from all of this one.
    pub(super) fn author(&self) -> Author {
        if self.clients.is_empty() { Author::Template } else { Author::Client }
    }

    /// Fails if the text has outgrown its bound, after which it takes no more.
    pub(super) fn check_size(&self) -> Result<()> {
        if self.len() > MAX_BYTES {
            return Err(Error::of_input(format!("a text is longer than {} MiB", MAX_BYTES >> 20)));
        }
        Ok(())
    }

    pub fn write(&mut self, string: &str, author: Author) -> &mut Self {
        let start = self.string.len();
        if start > MAX_BYTES {
            return self;
        }
        self.string.push_str(string);
        if author == Author::Client && !string.is_empty() {
            match self.clients.last_mut() {
                Some(last) if last.end == start => last.end = self.string.len(),
                _ => self.clients.push(start..self.string.len()),
            }
        }
        self
    }

    /// Appends text that is not the client's.
    pub fn push_str(&mut self, string: &str) -> &mut Self {
        self.write(string, Author::Template)
    }

    pub fn push(&mut self, other: &Self) -> &mut Self {
        self.push_part(other, other)
    }

    /// Appends `part`, which is a slice of `whole`.
    pub(super) fn push_part(&mut self, whole: &Self, part: &str) -> &mut Self {
        if self.len() <= MAX_BYTES {
            whole.runs(part).for_each(|(run, author)| _ = self.write(run, author));
        }
        self
    }

    /// Copies `part`, which is a slice of this text.
    pub fn part(&self, part: &str) -> Self {
        let mut text = Self::default();
        text.push_part(self, part);
        text
    }

    /// Rewrites each author's runs in turn. What replaces a run has the same author.
    pub(super) fn map(&self, mut rewrite: impl FnMut(&str) -> String) -> Self {
        let mut text = Self::default();
        self.runs(self).for_each(|(run, author)| _ = text.write(&rewrite(run), author));
        text
    }

    /// Each character, as a slice of this text.
    pub(super) fn letters(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.char_indices().map(|(at, c)| &self[at..at + c.len_utf8()])
    }

    /// Python's `strip`, of whitespace or of `chars`.
    pub fn strip(&self, chars: Option<&str>, start: bool, end: bool) -> Self {
        let goes = |c| chars.map_or_else(|| is_space(c), |chars| chars.contains(c));
        let part = if start { self.trim_start_matches(goes) } else { self };
        self.part(if end { part.trim_end_matches(goes) } else { part })
    }

    pub(super) fn repeated(&self, count: i128) -> Result<Self> {
        let mut text = Self::default();
        (0..repetitions(self.len(), count)?).for_each(|_| _ = text.push(self));
        Ok(text)
    }

    /// Fills up to `width` characters. `on_left` says how much of the padding goes before the text.
    pub(super) fn padded(
        &self,
        width: i128,
        fill: &Self,
        on_left: impl Fn(i128) -> i128,
    ) -> Result<Self> {
        let padding = width.saturating_sub(self.chars().count() as i128).max(0);
        let mut padded = fill.repeated(on_left(padding))?;
        padded.push(self).push(&fill.repeated(padding - on_left(padding))?);
        Ok(padded)
    }

    /// markupsafe's `escape`.
    pub(super) fn escaped(&self) -> Self {
        const ENTITIES: [(char, &str); 5] =
            [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
        if self.is_markup {
            return self.clone();
        }
        let escape = |run: &str| ENTITIES.iter().fold(run.to_owned(), |s, (c, e)| s.replace(*c, e));
        Self { is_markup: true, ..self.map(escape) }
    }

    /// Splits `part`, which is a slice of this text, where its author changes.
    fn runs<'a>(&'a self, part: &str) -> impl Iterator<Item = (&'a str, Author)> + use<'a> {
        let mut start =
            if part.is_empty() { 0 } else { part.as_ptr().addr() - self.as_ptr().addr() };
        let end = start + part.len();
        let mut clients = &self.clients[self.clients.partition_point(|c| c.end <= start)..];
        std::iter::from_fn(move || {
            let (stop, author) = match clients {
                _ if start == end => return None,
                [first, rest @ ..] if first.start <= start => {
                    clients = rest;
                    (first.end, Author::Client)
                }
                [first, ..] => (first.start, Author::Template),
                [] => (end, Author::Template),
            };
            let run = &self.string[start..stop.min(end)];
            start += run.len();
            Some((run, author))
        })
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.string
    }
}

/// Collects the parts of a string.
pub fn bounded<'a>(parts: impl Iterator<Item = &'a str>) -> Result<Vec<&'a str>> {
    let parts: Vec<_> = parts.take(MAX_LENGTH + 1).collect();
    if parts.len() > MAX_LENGTH {
        return Err(Error::new(format!("a list of a string's parts is longer than {MAX_LENGTH}")));
    }
    Ok(parts)
}

/// Python counts the four separator controls as whitespace too.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

/// How often to repeat something of `length` when `count` is asked for.
pub fn repetitions(length: usize, count: i128) -> Result<usize> {
    match count.max(0).saturating_mul(length as i128) {
        0 => Ok(0),
        total if total <= MAX_LENGTH as i128 => Ok(count as usize),
        _ => Err(Error::new(format!("a repetition is longer than {MAX_LENGTH}"))),
    }
}
