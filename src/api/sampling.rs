//! Reads the fields that decide how each token is drawn.

use std::collections::{BTreeMap, HashSet};

use super::{Service, error::ApiError, field::Field};
use crate::request::{Grammar, Penalties, Prose, SamplingParams};

/// Below this, dividing logits by the temperature only risks overflow.
const GREEDY_BELOW: f32 = 1e-5;

pub fn params(service: &Service, fields: &Field) -> Result<SamplingParams, ApiError> {
    let defaults = &service.settings.sampling;
    let temperature = fields.get("temperature").number(0.0..=100.0)?.or(defaults.temperature);
    let temperature = temperature.unwrap_or(1.0);
    let top_p = fields.get("top_p").number(0.0..=1.0)?.or(defaults.top_p).unwrap_or(1.0);
    let top_k = fields.get("top_k").integer(-1..=i64::MAX)?.or(defaults.top_k).unwrap_or(0);
    let greedy = temperature < GREEDY_BELOW || top_p == 0.0;
    Ok(SamplingParams {
        temperature: if greedy { 0.0 } else { temperature },
        top_k: u32::try_from(top_k).ok().filter(|&k| k < service.text.vocab).unwrap_or(0),
        top_p: if greedy { 1.0 } else { top_p },
        min_p: fields.get("min_p").number(0.0..=1.0)?.or(defaults.min_p).unwrap_or(0.0),
        ..SamplingParams::default()
    })
}

/// To vLLM and llama.cpp, -1 asks for a random seed.
pub fn seed(fields: &Field) -> Result<Option<u64>, ApiError> {
    let seed = fields.first_of(&["seed", "sampling_seed"]);
    let seed = seed.integer(i128::from(i64::MIN)..=i128::from(u64::MAX))?;
    Ok(seed.filter(|&seed| seed != -1).map(|seed| seed as u64))
}

pub fn penalties(service: &Service, fields: &Field) -> Result<Penalties, ApiError> {
    let vocab = service.text.vocab;
    let biases = fields.get("logit_bias");
    let mut logit_bias = BTreeMap::new();
    for key in biases.object()?.into_iter().flat_map(|biases| biases.keys()) {
        let id = key.parse::<u32>().ok().filter(|&id| id < vocab);
        let id =
            id.ok_or_else(|| biases.invalid(format!("must have token ids below {vocab} as keys")))?;
        logit_bias.extend(biases.get(key).number(-100.0..=100.0)?.map(|bias| (id, bias)));
    }
    let repetition = fields.first_of(&["repetition_penalty", "repeat_penalty"]);
    let repetition = repetition.number(0.01..=2.0)?;
    let frequency = fields.get("frequency_penalty").number(-2.0..=2.0)?.unwrap_or(0.0);
    let presence = fields.get("presence_penalty").number(-2.0..=2.0)?.unwrap_or(0.0);
    // llama.cpp's window for the penalties. Weir's is all of the output, which -1 asks for.
    let penalises = frequency != 0.0 || presence != 0.0 || repetition.is_some_and(|r| r != 1.0);
    if penalises && fields.value["repeat_last_n"] != -1 {
        fields.refuse(&["repeat_last_n"])?;
    }
    Ok(Penalties {
        frequency,
        presence,
        repetition: repetition.or(service.settings.sampling.repetition_penalty).unwrap_or(1.0),
        logit_bias: logit_bias.into_iter().collect(),
    })
}

/// vLLM's `allowed_token_ids`, as prose that bars every other token.
pub fn allowed_tokens(service: &Service, fields: &Field) -> Result<Option<Grammar>, ApiError> {
    let vocab = service.text.vocab;
    let allowed = HashSet::<u32>::from_iter(fields.get("allowed_token_ids").token_ids(vocab)?);
    Ok((!allowed.is_empty()).then(|| {
        let barred = (0..vocab).filter(|id| !allowed.contains(id)).collect();
        let prose = Prose { until: None, until_texts: Vec::new(), barred, reasoning: None };
        Grammar { prose: Some(prose), lark: "".into(), family: None }
    }))
}
