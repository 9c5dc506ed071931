//! Refusing a long prompt before it is tokenised, which in a burst would take more CPU than all else.
//!
//! A long body alone says nothing, since an agent's next turn is long and nearly all cached. Only
//! the text that this process has not tokenised lately counts.

use super::{Service, error::ApiError, reply};
use crate::{
    request::{Cause, Ending, Request, Shedding},
    text::tokenizer::Source,
};

/// Prose and code have fewer, so a prompt that would be admitted is seldom taken for a longer one.
const BYTES_PER_TOKEN: usize = 5;

/// Fails if `request`, whose prompt is to be `text`, is sure to be refused for overload.
pub fn check(
    service: &Service,
    request: &Request,
    text: &str,
    source: Source,
) -> Result<(), ApiError> {
    let applies = |shedding: &Shedding| {
        request.priority <= 0
            && shedding.only_client.is_none_or(|client| client == request.client)
            && text.len() / BYTES_PER_TOKEN > shedding.above_tokens as usize
    };
    let Some(shedding) = service.generate.status().shedding.filter(applies) else { return Ok(()) };
    let new_tokens = service.text.tokenizer.new_bytes(text, source) / BYTES_PER_TOKEN;
    // One that can never fit is told so, and not asked to return.
    if new_tokens <= shedding.above_tokens as usize || new_tokens >= service.context_tokens() {
        return Ok(());
    }
    let jitter = shedding.spread.mul_f64(fastrand::Rng::with_seed(reply::random()).f64());
    let ending = Ending {
        retry_after: Some(shedding.retry_after + jitter),
        ..Ending::new(
            Cause::Overloaded,
            "the predicted wait for a long prompt exceeds --max-queue-wait",
        )
    };
    service.recorder.refused(request.id.clone(), new_tokens as u32, &ending);
    Err(ending.into())
}
