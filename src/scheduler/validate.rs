//! Request validation. Token ids, sampling parameters and biases reach the device as they are, so
//! nothing out of range may pass, whatever has checked the request before.

use crate::{
    executor::Layout,
    request::{MAX_TOP_LOGPROBS, Request, SamplingParams},
};

/// Far more than decides any choice, and too little for a sum of biases to overflow.
const MAX_LOGIT_CHANGE: f32 = 1e9;
/// Below this, dividing a logit by the temperature could overflow, and the choice is greedy anyway.
const MIN_TEMPERATURE: f32 = 1e-6;

/// Says why this worker can never run `request`.
pub fn check(request: &Request, layout: &Layout) -> Result<(), String> {
    check_length(request, layout.context_tokens as usize)?;
    let Request { sampling, penalties, .. } = request;
    check_ids("the prompt", request.prompt.iter().chain(&request.generated), layout.vocab)?;
    check_ids("the stop tokens", &request.stop_tokens, layout.vocab)?;
    check_ids("logit_bias", penalties.logit_bias.iter().map(|(id, _)| id), layout.vocab)?;
    if sampling.top_logprobs > MAX_TOP_LOGPROBS {
        return Err(format!("top_logprobs must be at most {MAX_TOP_LOGPROBS}"));
    }
    let change = (-MAX_LOGIT_CHANGE, MAX_LOGIT_CHANGE);
    let ranges = [
        ("temperature", sampling.temperature, (0.0, MAX_LOGIT_CHANGE)),
        ("top_p", sampling.top_p, (0.0, 1.0)),
        ("min_p", sampling.min_p, (0.0, 1.0)),
        ("frequency_penalty", penalties.frequency, change),
        ("presence_penalty", penalties.presence, change),
        ("repetition_penalty", penalties.repetition, (1.0 / MAX_LOGIT_CHANGE, MAX_LOGIT_CHANGE)),
    ];
    let biases = penalties.logit_bias.iter().map(|&(_, bias)| ("logit_bias", bias, change));
    for (name, value, (least, most)) in ranges.into_iter().chain(biases) {
        if !(least..=most).contains(&value) {
            return Err(format!("{name} must be between {least} and {most}"));
        }
    }
    Ok(())
}

fn check_length(request: &Request, context: usize) -> Result<(), String> {
    let (prompt, generated) = (request.prompt.len(), request.generated.len());
    let output = generated.max(usize::from(request.max_new_tokens > 0));
    if prompt == 0 {
        Err("the prompt is empty".into())
    } else if prompt + output > context {
        Err(format!("a prompt of {prompt} tokens leaves no room in the context of {context}"))
    } else {
        Ok(())
    }
}

fn check_ids<'a>(
    place: &str,
    ids: impl IntoIterator<Item = &'a u32>,
    vocab: u32,
) -> Result<(), String> {
    match ids.into_iter().find(|&&id| id >= vocab) {
        Some(id) => Err(format!("token {id} in {place} is outside the vocabulary of {vocab}")),
        None => Ok(()),
    }
}

/// The same choice of tokens, without the extremes that a kernel would have to treat apart.
pub fn normalise(mut sampling: SamplingParams, vocab: u32) -> SamplingParams {
    if sampling.temperature < MIN_TEMPERATURE || sampling.top_p == 0.0 {
        (sampling.temperature, sampling.top_p) = (0.0, 1.0);
    }
    if sampling.top_k >= vocab {
        sampling.top_k = 0;
    }
    sampling.top_logprobs = sampling.top_logprobs.min(vocab);
    sampling
}
