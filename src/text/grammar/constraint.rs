//! Follows one sequence through its prose and its grammar.

use std::sync::Arc;

use llguidance::{Matcher, toktrie::SimpleVob};

use super::{families::Family, first_line};
use crate::request::{Prose, Reasoning};

/// One sequence's place in its grammar.
#[derive(Clone)]
pub struct Constraint {
    /// Until it ends. Its budget counts down.
    prose: Option<Prose>,
    /// The last bytes of the prose, which may be the start of a text that ends it.
    tail: Vec<u8>,
    /// Absent if the prose has no end.
    matcher: Option<Matcher>,
    /// Keeps the lexers for the request's later choices.
    _family: Arc<Family>,
    vocab: u32,
}

impl Constraint {
    pub(super) fn new(
        prose: Option<Prose>,
        matcher: Option<Matcher>,
        family: Arc<Family>,
        vocab: u32,
    ) -> Result<Self, String> {
        if let Some(Prose { until, barred, reasoning, .. }) = &prose {
            let marks = reasoning.iter().flat_map(|r| r.start.into_iter().chain([r.end]));
            if barred.iter().chain(until).copied().chain(marks).any(|id| id >= vocab) {
                return Err("it names a token that the model does not have".into());
            }
        }
        Ok(Self { prose, tail: Vec::new(), matcher, _family: family, vocab })
    }

    /// Bit `id % 32` of word `id / 32` is set if token `id` may come next, and `None` allows all.
    /// Once the grammar is complete, only the end-of-text tokens may.
    pub fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let mask = match (&self.prose, &mut self.matcher) {
            (Some(prose), Some(matcher)) if let Some((start, end)) = optional_reasoning(prose) => {
                let mut mask = matcher.compute_mask_or_eos().map_err(first_line)?;
                mask.disallow_token(end);
                mask.allow_token(start);
                Some(mask)
            }
            (Some(prose), _) => prose_mask(prose, self.vocab as usize),
            (None, matcher) => matcher
                .as_mut()
                .map(Matcher::compute_mask_or_eos)
                .transpose()
                .map_err(first_line)?,
        };
        Ok(mask.map(|mask| {
            let mut words = mask.as_slice().to_vec();
            words.resize(self.vocab.div_ceil(32) as usize, 0);
            words
        }))
    }

    /// Moves past `token`, which must have been allowed.
    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        if self.read_as_prose(token)? {
            return Ok(());
        }
        self.prose = None;
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        if !matcher.is_stopped() || matcher.is_error() {
            return matcher.consume_token(token).map_err(first_line);
        }
        match matcher.tok_env().map_err(first_line)?.tok_trie().eos_tokens().contains(&token) {
            true => Ok(()),
            false => Err("a token follows the end of the grammar".into()),
        }
    }

    /// Fails this constraint, and every other that shares its lexer.
    #[cfg(test)]
    pub(super) fn break_lexer(&mut self) {
        self.matcher.as_mut().unwrap().test_trigger_lexer_error().unwrap_err();
    }

    /// Says whether `token` has been dealt with. If not, it is the grammar's.
    fn read_as_prose(&mut self, token: u32) -> Result<bool, String> {
        let Some(prose) = &mut self.prose else { return Ok(false) };
        let is_only_reasoning = optional_reasoning(prose).is_some();
        match prose.reasoning.as_mut().and_then(|reasoning| reasoning.start.take()) {
            Some(start) if start == token => return Ok(true),
            Some(_) if is_only_reasoning => return Ok(false),
            Some(_) => prose.reasoning = None,
            None => {}
        }
        if forced(prose).map_or(prose.barred.contains(&token), |only| only != token) {
            return Err("a token is not allowed in prose".into());
        }
        if prose.until == Some(token) {
            return Ok(false);
        }
        match &mut prose.reasoning {
            Some(reasoning) if reasoning.end == token => prose.reasoning = None,
            Some(reasoning) => reasoning.budget = reasoning.budget.map(|tokens| tokens - 1),
            None => self.look_for_texts(token)?,
        }
        Ok(true)
    }

    /// Ends the prose if `token` completes one of its texts, and has the grammar read from there. If
    /// the token goes on in a way that the grammar cannot, the text was only mentioned.
    fn look_for_texts(&mut self, token: u32) -> Result<(), String> {
        let (Some(prose), Some(matcher)) = (&self.prose, &mut self.matcher) else { return Ok(()) };
        let Some(longest) = prose.until_texts.iter().map(String::len).max() else { return Ok(()) };
        let vocabulary = matcher.tok_env().map_err(first_line)?;
        let (trie, known_bytes) = (vocabulary.tok_trie(), self.tail.len());
        self.tail.extend(trie.token(token));
        for start in 0..self.tail.len() {
            let rest = &self.tail[start..];
            let is_new = |text: &String| start + text.len() > known_bytes;
            if prose.until_texts.iter().any(|t| is_new(t) && rest.starts_with(t.as_bytes())) {
                let tokens = trie.greedy_tokenize(rest);
                if matcher.validate_tokens(&tokens).map_err(first_line)? == tokens.len() {
                    self.prose = None;
                    return matcher.consume_tokens(&tokens).map_err(first_line);
                }
            }
        }
        self.tail.drain(..self.tail.len().saturating_sub(longest));
        Ok(())
    }
}

/// The tokens around the reasoning, if that is all of the prose and the next token decides whether
/// there is any.
fn optional_reasoning(prose: &Prose) -> Option<(u32, u32)> {
    let Reasoning { start, end, .. } = prose.reasoning?;
    start.zip(prose.until.filter(|&until| until == end))
}

/// The token that must come now, because the budget has room for no other.
fn forced(prose: &Prose) -> Option<u32> {
    let Reasoning { start, end, budget } = prose.reasoning?;
    (start.is_none() && budget? <= 1).then_some(end)
}

fn prose_mask(prose: &Prose, vocab: usize) -> Option<SimpleVob> {
    if let Some(only) = forced(prose) {
        let mut mask = SimpleVob::alloc(vocab);
        mask.allow_token(only);
        return Some(mask);
    }
    (!prose.barred.is_empty()).then(|| {
        let mut mask = SimpleVob::alloc_ones(vocab);
        prose.barred.iter().for_each(|&token| mask.disallow_token(token));
        mask
    })
}
