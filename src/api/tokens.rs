//! A choice's tokens, with their logprobs packed at 8 bytes each.

use std::{ops::Range, sync::Arc};

use super::{allowance::Allowance, error::ApiError};
use crate::request::Token;

/// Which logprobs a reply needs to have at hand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keep {
    #[default]
    None,
    /// Those that have yet to be streamed.
    Unwritten,
    All,
}

#[derive(Clone)]
pub struct Tokens {
    ids: Vec<u32>,
    keep: Keep,
    /// For each of the latest tokens, where its run of `logprobs` begins.
    starts: Vec<u32>,
    /// Each run has the token itself, and then the likeliest at its position.
    logprobs: Vec<(u32, f32)>,
    /// Lasts as long as any part of the reply that is still to be written from here.
    allowance: Arc<Allowance>,
}

impl Tokens {
    pub fn new(keep: Keep, allowance: Arc<Allowance>) -> Self {
        Self { ids: Vec::new(), keep, starts: Vec::new(), logprobs: Vec::new(), allowance }
    }

    /// The memory for one token with `top` alternatives.
    pub fn bytes_each(top: usize) -> usize {
        2 * size_of::<u32>() + (1 + top) * size_of::<(u32, f32)>()
    }

    pub fn push(&mut self, token: &Token) {
        self.ids.push(token.id);
        if self.keep != Keep::None {
            self.starts.push(self.logprobs.len() as u32);
            self.logprobs.push((token.id, token.logprob));
            self.logprobs.extend(&token.top);
        }
    }

    /// An output's length is not known beforehand, so its logprobs are counted as they come.
    pub fn push_output(&mut self, token: &Token) -> Result<(), ApiError> {
        if self.keep == Keep::All {
            let advice = "ask for fewer tokens, alternatives or choices, or for a stream of deltas";
            self.allowance.take(Self::bytes_each(token.top.len()), "logprobs", advice)?;
        }
        self.push(token);
        Ok(())
    }

    /// The first `written` tokens have been streamed.
    pub fn forget(&mut self, written: usize) {
        if self.keep == Keep::Unwritten {
            self.starts.drain(..written - self.first_kept());
            let gone = self.starts.first().copied().unwrap_or(self.logprobs.len() as u32);
            self.logprobs.drain(..gone as usize);
            self.starts.iter_mut().for_each(|start| *start -= gone);
        }
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The tokens in `range`, whose logprobs must have been kept.
    pub fn range(
        self: &Arc<Self>,
        range: Range<usize>,
    ) -> impl Iterator<Item = Token> + Clone + Send + use<> {
        let tokens = self.clone();
        range.map(move |index| tokens.get(index))
    }

    fn first_kept(&self) -> usize {
        self.ids.len() - self.starts.len()
    }

    fn get(&self, index: usize) -> Token {
        let run = index - self.first_kept();
        let end = self.starts.get(run + 1).map_or(self.logprobs.len(), |&end| end as usize);
        let run = &self.logprobs[self.starts[run] as usize..end];
        Token { id: run[0].0, logprob: run[0].1, top: run[1..].to_vec() }
    }
}
