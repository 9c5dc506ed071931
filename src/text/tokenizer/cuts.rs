//! Where a text may be cut without changing its tokens, which is learnt by probing the tokenizer.

use std::{ops::RangeInclusive, sync::OnceLock};

use tokenizers::{
    AddedToken, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Result, Tokenizer,
};

/// What a word may end in. A tokenizer treats each range alike and takes none for symbols, and
/// normalisation leaves them letters.
const SCRIPTS: [RangeInclusive<char>; 14] = [
    '0'..='9',
    'a'..='z',
    'A'..='Z',
    'à'..='ö',
    'α'..='ω',
    'а'..='я',
    'א'..='ת',
    'ا'..='غ',
    'क'..='ह',
    'ก'..='ฮ',
    'ぁ'..='ゖ',
    'ァ'..='ヺ',
    '一'..='龥',
    '가'..='힣',
];

/// What may follow a word. An apostrophe is left out, since it can belong to the word.
const ENDS: [char; 29] = [
    ' ', '\n', '\r', '\t', ',', '.', ';', '"', ')', ']', '}', '+', '/', '-', '=', '，', '。', '、',
    '\u{3000}', '0', '1', '2', '3', '4', '5', '6', '7', '8', '9',
];

pub struct Cuts {
    /// Whether a cut is safe between a script and an end. Few pairs are ever asked about.
    gaps: Box<[[OnceLock<bool>; ENDS.len()]; SCRIPTS.len()]>,
    pub before_controls: bool,
}

impl Cuts {
    pub fn new(tokenizer: &Tokenizer, controls: &[AddedToken]) -> Self {
        let gaps: [[OnceLock<bool>; _]; _] =
            std::array::from_fn(|_| std::array::from_fn(|_| OnceLock::new()));
        let bar = |(script, end): (usize, usize)| _ = gaps[script][end].set(false);
        let mut before_controls = true;
        for token in tokenizer.get_added_tokens_decoder().values() {
            let (first, last) = (token.content.chars().next(), token.content.chars().next_back());
            // Such a token takes in, or looks at, the character on the far side of a cut.
            let looks_ahead = token.rstrip || token.single_word;
            for (script, letters) in SCRIPTS.iter().enumerate() {
                for (end, &c) in ENDS.iter().enumerate() {
                    let is_last = last.is_some_and(|last| letters.contains(&last));
                    if (looks_ahead && is_last) || (token.single_word && first == Some(c)) {
                        bar((script, end));
                    }
                }
            }
            let pairs = token.content.chars().zip(token.content.chars().skip(1));
            pairs.filter_map(|(before, after)| classify(before, after)).for_each(bar);
            before_controls &= !token.lstrip && !token.single_word;
        }
        // A normaliser can hide such a token, and then the text around its spelling is one piece.
        before_controls &=
            !(controls.iter().any(|token| token.normalized) && normalizes(tokenizer));
        Self { gaps: Box::new(gaps), before_controls }
    }

    /// The first place for a cut in `text` after `start` bytes, leaving control tokens aside.
    pub fn first_gap(&self, tokenizer: &Tokenizer, text: &str, start: usize) -> Option<usize> {
        let start = text.ceil_char_boundary(start);
        let rest = &text[start..];
        let mut pairs = rest.chars().zip(rest.char_indices().skip(1));
        let (_, (at, _)) = pairs.find(|&(before, (_, after))| {
            classify(before, after).is_some_and(|(script, end)| {
                let probe = || splits(tokenizer, *SCRIPTS[script].start(), after).unwrap_or(false);
                *self.gaps[script][end].get_or_init(probe)
            })
        })?;
        Some(start + at)
    }
}

/// The places of the two in [`SCRIPTS`] and [`ENDS`]. How a number splits depends on its length.
fn classify(before: char, after: char) -> Option<(usize, usize)> {
    if after.is_alphabetic() || (before.is_ascii_digit() && after.is_ascii_digit()) {
        return None;
    }
    let script = SCRIPTS.iter().position(|letters| letters.contains(&before))?;
    Some((script, ENDS.iter().position(|&end| end == after)?))
}

/// Whether the normaliser does anything to a sample with a space, a capital and a combining mark.
fn normalizes(tokenizer: &Tokenizer) -> bool {
    const SAMPLE: &str = " A>\u{338} é ";
    let mut text = SAMPLE.into();
    let outcome = tokenizer.get_normalizer().map(|normalizer| normalizer.normalize(&mut text));
    outcome.is_some_and(|outcome| outcome.is_err() || text.get() != SAMPLE)
}

/// Whether the tokenizer splits a text between a word of `letter` and `end`, whatever comes next, and
/// reads each side as it would alone.
fn splits(tokenizer: &Tokenizer, letter: char, end: char) -> Result<bool> {
    let ids = |text: &str| tokenizer.encode_fast(text, false).map(|found| found.get_ids().to_vec());
    let left = format!("{letter}{letter}");
    for right in [end.to_string(), format!("{end}{left}"), format!("{end}{end}")] {
        let both = format!("{left}{right}");
        let mut words = PreTokenizedString::from(both.as_str());
        if let Some(splitter) = tokenizer.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut words)?;
        }
        let words = words.get_splits(OffsetReferential::Original, OffsetType::None);
        if !words.iter().any(|(_, (start, _), _)| *start == left.len())
            || ids(&both)? != [ids(&left)?, ids(&right)?].concat()
        {
            return Ok(false);
        }
    }
    Ok(true)
}
