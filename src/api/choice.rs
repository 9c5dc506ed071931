//! One generation's result so far, built from its events in a form that every dialect can format.

use std::{ops::Range, sync::Arc};

use serde_json::{Value, json};

use super::{
    active::Stopper,
    error::{ApiError, Kind},
    reply,
    submission::Task,
    tokens::{Keep, Tokens},
};
use crate::{
    request::{CachedTokens, Cause, Ending, Event, Token},
    text::{
        output::{Delta, Malformed, Part, PartKind, Reader},
        tokenizer::Tokenizer,
    },
};

pub struct Choice {
    /// The name under which it can be aborted.
    pub name: String,
    pub prompt_tokens: usize,
    pub cached: CachedTokens,
    /// The prompt's tokens from `score_prompt_from` on.
    pub scored: Arc<Tokens>,
    /// Every generated token up to the stop, a stop token included.
    pub tokens: Arc<Tokens>,
    pub finish: Option<Finish>,
    reader: Reader,
    /// The stop tokens, unless they are part of the output.
    unshown: Arc<[u32]>,
    /// Makes the ids of this choice's parts unique.
    nonce: u64,
    reported_tokens: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    StopToken,
    StopString(String),
    /// The model ended its turn after one or more whole calls.
    ToolCalls,
    Length,
    Aborted,
}

/// What has been added to a choice since it was last written.
pub struct News {
    pub deltas: Vec<Delta>,
    pub tokens: Range<usize>,
}

impl Choice {
    pub fn new(task: &Task, tokenizer: Arc<Tokenizer>) -> Self {
        let Task { request, reading, keep, allowance, .. } = task;
        Self {
            name: request.id.clone(),
            prompt_tokens: request.prompt.len(),
            cached: CachedTokens::default(),
            scored: Arc::new(Tokens::new(Keep::All, allowance.clone())),
            tokens: Arc::new(Tokens::new(*keep, allowance.clone())),
            finish: None,
            reader: Reader::new(tokenizer, reading),
            unshown: if reading.keeps_stop { [].into() } else { request.stop_tokens[..].into() },
            nonce: reply::random(),
            reported_tokens: 0,
        }
    }

    pub fn apply(&mut self, event: Event, stopper: &Stopper) -> Result<(), ApiError> {
        match event {
            Event::Started(cached) => self.cached = cached,
            Event::Scored(tokens) => {
                let scored = Arc::make_mut(&mut self.scored);
                tokens.iter().for_each(|token| scored.push(token));
            }
            // Tokens that were on their way when a stop string was found.
            Event::Token(_) if self.reader.stop_string().is_some() => {}
            Event::Token(token) => {
                if !self.unshown.contains(&token.id) {
                    self.reader.push(token.id)?;
                }
                Arc::make_mut(&mut self.tokens).push_output(&token)?;
                if self.reader.stop_string().is_some() {
                    stopper.stop(Cause::StopString);
                }
            }
            Event::End(ending) => {
                self.reader.finish()?;
                self.finish = Some(self.finish_reason(ending)?);
            }
        }
        Ok(())
    }

    fn finish_reason(&self, ending: Ending) -> Result<Finish, ApiError> {
        if let Some(stop) = self.reader.stop_string() {
            return Ok(Finish::StopString(stop.into()));
        }
        let last_call = self.parts().iter().rev().find_map(|part| match part.kind {
            PartKind::Call { complete, .. } => Some(complete),
            _ => None,
        });
        match ending.cause {
            Cause::StopToken if last_call == Some(true) => Ok(Finish::ToolCalls),
            Cause::StopToken => Ok(Finish::StopToken),
            Cause::Length => Ok(Finish::Length),
            Cause::Aborted => Ok(Finish::Aborted),
            _ => Err(ending.into()),
        }
    }

    pub fn take_news(&mut self) -> News {
        let start = std::mem::replace(&mut self.reported_tokens, self.tokens.len());
        Arc::make_mut(&mut self.tokens).forget(start);
        News { deltas: self.reader.take_deltas(), tokens: start..self.tokens.len() }
    }

    pub fn parts(&self) -> &[Part] {
        self.reader.parts()
    }

    /// All the parts of one kind, joined.
    pub fn joined(&self, kind: &PartKind) -> String {
        self.parts().iter().filter(|part| part.kind == *kind).map(|part| &*part.text).collect()
    }

    pub fn added(&self, delta: &Delta) -> &str {
        &self.parts()[delta.part].text[delta.bytes.clone()]
    }

    /// The text of `news`, for output that has no other kind of part.
    pub fn new_text(&self, news: &News) -> String {
        news.deltas.iter().map(|delta| self.added(delta)).collect()
    }

    /// The `tokens` in `range` that stand for output: all but a stop token that was left out.
    pub fn shown_tokens(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = Token> + Clone + Send + use<> {
        let unshown = self.unshown.clone();
        self.tokens.range(range).filter(move |token| !unshown.contains(&token.id))
    }

    pub fn part_id(&self, prefix: &str, part: usize) -> String {
        format!("{prefix}_{:016x}{part:x}", self.nonce)
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.reader.reasoning_tokens()
    }

    /// SGLang's `matched_stop`: the string, or the token's id.
    pub fn matched_stop(&self) -> Value {
        match &self.finish {
            Some(Finish::StopString(stop)) => json!(stop),
            Some(Finish::StopToken | Finish::ToolCalls) => json!(self.tokens.ids().last()),
            _ => Value::Null,
        }
    }

    pub fn cached_tokens(&self) -> usize {
        self.cached.total() as usize
    }
}

pub const ABORTED: &str = "The request was aborted through /abort_request.";

impl From<Malformed> for ApiError {
    fn from(error: Malformed) -> Self {
        Self::new(Kind::Internal, error.to_string())
    }
}
