//! Keeps a client's text from becoming a control token, by breaking up any spelling that it is part of.

use std::{borrow::Cow, cell::Cell, ops::Range};

use aho_corasick::Input;
use tokenizers::NormalizedString;

use super::{EncodeError, Kind, Tokenizer};

/// In a template's output, makes the next character literal. Unicode reserves it for internal use.
pub const ESCAPE: char = '\u{FDD0}';

impl Tokenizer {
    /// Protects a client's text for a [`Source::Template`](super::Source::Template).
    pub fn quote<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.quote_parts(text, std::slice::from_ref(&(0..text.len())))
    }

    /// As [`Self::quote`], for a text of which the client wrote only `parts`, which are in order.
    pub fn quote_parts<'a>(&self, text: &'a str, parts: &[Range<usize>]) -> Cow<'a, str> {
        let doubled = |part: &str| part.replace(ESCAPE, &format!("{ESCAPE}{ESCAPE}"));
        let (mut quoted, mut copied, mut searched) = (String::new(), 0, 0);
        while let Some(found) = self.controls.find(Input::new(text).range(searched..)) {
            searched = found.end();
            let next = parts.get(parts.partition_point(|part| part.end <= found.start()));
            if let Some(part) = next.filter(|part| part.start < found.end()) {
                // The search resumes inside the match, because spellings can overlap.
                searched = part.start.max(text.ceil_char_boundary(found.start() + 1));
                quoted += &doubled(&text[copied..searched]);
                quoted.push(ESCAPE);
                copied = searched;
            }
        }
        if copied == 0 && !text.contains(ESCAPE) {
            return Cow::Borrowed(text);
        }
        Cow::Owned(quoted + &doubled(&text[copied..]))
    }

    /// Fails if quoted text became a control token all the same. That takes a token of one character,
    /// a normaliser that makes a token's spelling, or a model that finds the token in ordinary text.
    pub(super) fn check_controls(&self, chunk: &str, ids: &[u32]) -> Result<(), EncodeError> {
        let is_control = |id: &&u32| self.kind(**id) != Kind::Text && Some(**id) != self.unknown;
        let mut spelled = self.controls.find_iter(chunk).filter_map(|found| {
            let (spelling, after) = (&chunk[found.range()], &chunk[found.end()..]);
            let is_escaped = || after.chars().take_while(|&c| c == ESCAPE).count() % 2 == 1;
            (spelling.chars().count() > 1 || !is_escaped()).then_some(spelling.as_bytes())
        });
        match ids.iter().filter(is_control).find(|&&id| !spelled.any(|s| s == self.bytes(id))) {
            Some(&id) => Err(EncodeError::Failed(format!(
                "part of it would become the control token {}",
                String::from_utf8_lossy(self.bytes(id)),
            ))),
            None => Ok(()),
        }
    }
}

pub fn remove_escapes(part: &mut NormalizedString) -> tokenizers::Result<()> {
    let literal = Cell::new(false);
    part.filter(|c| {
        literal.set(c == ESCAPE && !literal.get());
        !literal.get()
    });
    Ok(())
}
