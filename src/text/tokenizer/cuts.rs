//! Where a text may be cut without changing its tokens, which is learnt by probing the tokenizer.

use tokenizers::{
    AddedToken, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Result, Tokenizer,
};

/// What ends a word in text without spaces, such as Chinese or a table of numbers.
const WORD_ENDS: [char; 3] = ['\n', '，', '。'];

#[derive(Clone, Copy)]
pub struct Cuts {
    /// At a space between two letters.
    between_words: bool,
    /// Between a word or a number and one of [`WORD_ENDS`].
    after_words: bool,
    pub before_controls: bool,
}

impl Cuts {
    pub fn probe(tokenizer: &Tokenizer, controls: &[AddedToken]) -> Result<Self> {
        let splits_words = splits(tokenizer, "ab", " cd")?;
        let mut splits_ends = true;
        for word in ["ab", "1", "水"] {
            for end in WORD_ENDS {
                splits_ends &= splits(tokenizer, word, &end.to_string())?;
            }
        }
        let looks_back = |token: &AddedToken| {
            token.lstrip || token.single_word || (token.normalized && !splits_words)
        };
        let in_control =
            |chars: &[char]| controls.iter().any(|token| token.content.contains(chars));
        Ok(Self {
            between_words: splits_words && !in_control(&[' ']),
            after_words: splits_ends && !in_control(&WORD_ENDS),
            before_controls: !controls.iter().any(looks_back),
        })
    }

    /// The first place for a cut in `text` after `start` bytes, leaving control tokens aside.
    pub fn first_gap(self, text: &str, start: usize) -> Option<usize> {
        let start = text.ceil_char_boundary(start);
        let rest = &text[start..];
        let mut pairs = rest.chars().zip(rest.char_indices().skip(1));
        let (_, (at, _)) = pairs.find(|&(before, (at, after))| match after {
            ' ' => {
                self.between_words
                    && before.is_ascii_alphabetic()
                    && rest.as_bytes().get(at + 1).is_some_and(u8::is_ascii_alphabetic)
            }
            _ => self.after_words && WORD_ENDS.contains(&after) && is_in_word(before),
        })?;
        Some(start + at)
    }
}

/// An ASCII letter or digit, a hiragana or a common ideograph. No tokenizer takes one for a symbol.
fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, 'ぁ'..='ゖ' | '一'..='龥')
}

/// Whether the tokenizer splits a text between these two words, and reads each as it would alone.
fn splits(tokenizer: &Tokenizer, left: &str, right: &str) -> Result<bool> {
    let ids = |text: &str| tokenizer.encode_fast(text, false).map(|found| found.get_ids().to_vec());
    let both = format!("{left}{right}");
    let mut words = PreTokenizedString::from(both.as_str());
    if let Some(splitter) = tokenizer.get_pre_tokenizer() {
        splitter.pre_tokenize(&mut words)?;
    }
    Ok(words.get_splits(OffsetReferential::Original, OffsetType::None).len() == 2
        && ids(&both)? == [ids(left)?, ids(right)?].concat())
}
