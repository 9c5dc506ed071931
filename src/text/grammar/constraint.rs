//! Follows one sequence through its prose and its grammar.

use llguidance::{Matcher, toktrie::SimpleVob};

use super::first_line;
use crate::request::Prose;

/// One sequence's place in its grammar.
#[derive(Clone)]
pub struct Constraint {
    /// Until it ends. Its budget counts down.
    prose: Option<Prose>,
    /// Absent if the prose has no end.
    matcher: Option<Matcher>,
    vocab: u32,
}

impl Constraint {
    pub(super) fn new(
        prose: Option<Prose>,
        matcher: Option<Matcher>,
        vocab: u32,
    ) -> Result<Self, String> {
        if let Some(Prose { until, barred, budget }) = &prose
            && barred.iter().chain(until).chain(&budget.map(|b| b.end)).any(|&id| id >= vocab)
        {
            return Err("it names a token that the model does not have".into());
        }
        Ok(Self { prose, matcher, vocab })
    }

    /// Bit `id % 32` of word `id / 32` is set if token `id` may come next, and `None` allows all.
    /// Once the grammar is complete, only the end-of-text tokens may.
    pub fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let mask = match (&self.prose, &mut self.matcher) {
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
        if let Some(prose) = &mut self.prose {
            if forced(prose).map_or(prose.barred.contains(&token), |only| only != token) {
                return Err("a token is not allowed in prose".into());
            }
            prose.budget.take_if(|budget| budget.end == token);
            if let Some(budget) = &mut prose.budget {
                budget.tokens -= 1;
            }
            if prose.until != Some(token) {
                return Ok(());
            }
            self.prose = None;
        }
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        if !matcher.is_stopped() || matcher.is_error() {
            return matcher.consume_token(token).map_err(first_line);
        }
        match matcher.tok_env().map_err(first_line)?.tok_trie().eos_tokens().contains(&token) {
            true => Ok(()),
            false => Err("a token follows the end of the grammar".into()),
        }
    }
}

/// The token that must come now, because the budget has room for no other.
fn forced(prose: &Prose) -> Option<u32> {
    prose.budget.filter(|budget| budget.tokens <= 1).map(|budget| budget.end)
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
