//! Where each token begins in a choice's text, in characters.

use std::sync::Arc;

use crate::text::tokenizer::{Decoder, Tokenizer};

/// Decodes tokens as the text itself was decoded, and counts.
#[derive(Clone)]
pub struct Offsets {
    tokenizer: Arc<Tokenizer>,
    decoder: Decoder,
    chars: usize,
}

impl Offsets {
    /// `chars` characters come before the first token.
    pub fn new(tokenizer: Arc<Tokenizer>, decoder: Decoder, chars: usize) -> Self {
        Self { tokenizer, decoder, chars }
    }

    /// A token that is left out of the text stands where the next one does, and one that begins
    /// inside a character stands at that character.
    pub fn place(&mut self, id: u32) -> usize {
        let (before, mut added) = (self.chars, String::new());
        self.decoder.push(&self.tokenizer, id, &mut added);
        self.chars += added.chars().count();
        // What comes before the token's own text is a broken character that it did not complete.
        let own = str::from_utf8(self.tokenizer.bytes(id)).ok();
        let broken = own.and_then(|own| added.strip_suffix(own));
        before + broken.map_or(0, |broken| broken.chars().count())
    }
}
