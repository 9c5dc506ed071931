//! Token ids to text, one token at a time.

use super::{Kind, Tokenizer};

/// Holds back the bytes of an unfinished character, so that the pieces it gives, joined, equal the
/// lossy decoding of all the bytes at once.
#[derive(Clone)]
pub struct Decoder {
    unfinished: Vec<u8>,
    at_start: bool,
    skip_special: bool,
}

impl Decoder {
    /// `at_start` says that the tokens begin a text, instead of continuing one.
    pub fn new(at_start: bool, skip_special: bool) -> Self {
        Self { unfinished: Vec::new(), at_start, skip_special }
    }

    /// Appends to `text` the characters that token `id` completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32, text: &mut String) {
        if self.skip_special && tokenizer.kind(id) == Kind::Special {
            return;
        }
        let mut bytes = tokenizer.bytes(id);
        if std::mem::take(&mut self.at_start) && tokenizer.pads_start {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.unfinished.len() - if may_finish { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.unfinished[..settled]));
        self.unfinished.drain(..settled);
    }

    /// Gives up on an unfinished character.
    pub fn flush(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&self.unfinished));
        self.unfinished.clear();
    }
}
