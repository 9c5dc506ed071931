//! One generation's result so far, built from its events in a form that every dialect can format.

use std::{ops::Range, sync::Arc};

use serde_json::{Value, json};

use super::{
    active::Stopper,
    error::{ApiError, Kind},
    reply,
};
use crate::{
    request::{CachedTokens, Cause, Ending, Event, Request, Token},
    text::{
        output::{Delta, Malformed, Part, PartKind, Reader, Reading},
        tokenizer::Tokenizer,
    },
};

pub struct Choice {
    /// The name under which it can be aborted.
    pub name: String,
    pub prompt_tokens: usize,
    pub cached: CachedTokens,
    /// The prompt's tokens from `score_prompt_from` on.
    pub scored: Vec<Token>,
    /// Every generated token up to the stop, a stop token included.
    pub tokens: Vec<Token>,
    pub finish: Option<Finish>,
    reader: Reader,
    stop_tokens: Vec<u32>,
    keeps_stop: bool,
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
    pub fn new(request: &Request, tokenizer: Arc<Tokenizer>, reading: &Reading) -> Self {
        Self {
            name: request.id.clone(),
            prompt_tokens: request.prompt.len(),
            cached: CachedTokens::default(),
            scored: Vec::new(),
            tokens: Vec::new(),
            finish: None,
            reader: Reader::new(tokenizer, reading),
            stop_tokens: request.stop_tokens.clone(),
            keeps_stop: reading.keeps_stop,
            nonce: reply::random(),
            reported_tokens: 0,
        }
    }

    pub fn apply(&mut self, event: Event, stopper: &Stopper) -> Result<(), ApiError> {
        match event {
            Event::Started(cached) => self.cached = cached,
            Event::Scored(tokens) => self.scored.extend(tokens),
            // Tokens that were on their way when a stop string was found.
            Event::Token(_) if self.reader.stop_string().is_some() => {}
            Event::Token(token) => {
                if self.keeps_stop || !self.stop_tokens.contains(&token.id) {
                    self.reader.push(token.id)?;
                }
                self.tokens.push(token);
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
    pub fn shown_tokens(&self, range: Range<usize>) -> impl Iterator<Item = &Token> {
        self.tokens[range].iter().filter(|t| self.keeps_stop || !self.stop_tokens.contains(&t.id))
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
            Some(Finish::StopToken | Finish::ToolCalls) => json!(self.tokens.last().map(|t| t.id)),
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
