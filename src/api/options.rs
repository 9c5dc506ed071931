//! The request fields that all dialects share: sampling, limits, stops and scheduling.
//!
//! Everything is range-checked here, so that no value can harm the requests beside it.

use std::collections::BTreeMap;

use super::{
    Service, call::Call, error::ApiError, field::Field, reply, sglang::pairing, submission::Task,
};
use crate::{
    request::{MAX_TOP_LOGPROBS, Penalties, Request, SamplingParams},
    text::{
        output::{Reading, StopString},
        tokenizer::{EncodeError, Source},
    },
};

/// The most choices for one prompt.
pub const MAX_N: usize = 128;
/// The most choices in one request, over all its prompts.
pub const MAX_CHOICES: usize = 1024;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;
const MAX_SALT_BYTES: usize = 1024;
/// Each choice has its own copy of its prompt, its grammar and its biases. This bounds them together.
const MAX_COPIED_BYTES: usize = 128 << 20;

/// Below this, dividing logits by the temperature only risks overflow.
const GREEDY_BELOW: f32 = 1e-5;

/// SGLang's, vLLM's and OpenAI's fields that would change the result, and that Weir does not have.
const UNSUPPORTED: &[&str] = &[
    "lora_path",
    "custom_logit_processor",
    "custom_params",
    "return_hidden_states",
    "return_routed_experts",
    "return_indexer_topk",
    "return_sampling_mask",
    "return_entropy",
    "return_meta_info",
    "return_token_ids",
    "return_prompt_token_ids",
    "max_thinking_tokens",
    "session_params",
    "stop_regex",
    "structural_tag",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "moderation",
];

#[derive(Clone)]
pub struct Options {
    /// Lacks the prompt, `max_new_tokens` and the seed.
    pub request: Request,
    pub reading: Reading,
    pub n: usize,
    pub max_tokens: Option<u32>,
    /// The budget when the request names none. `None` is the rest of the context.
    pub default_max_tokens: Option<u32>,
    /// An output budget beyond the context is cut to fit, instead of being refused.
    pub fits_output: bool,
    /// Without one, each choice draws its own.
    seed: Option<u64>,
}

impl Options {
    /// `fields` is where the sampling fields are: the body itself, except in `/generate`.
    pub fn read(call: &Call, fields: &Field) -> Result<Self, ApiError> {
        let (service, body) = (call.service, &call.body);
        body.refuse(UNSUPPORTED)?;
        fields.refuse(UNSUPPORTED)?;
        let max = fields.first_of(&[
            "max_completion_tokens",
            "max_tokens",
            "max_output_tokens",
            "max_new_tokens",
        ]);
        let max_tokens = max.integer(0..=u32::MAX)?;
        let min = fields.first_of(&["min_tokens", "min_new_tokens"]);
        let priority = body.get("priority").integer(i32::MIN..=i32::MAX)?;
        let request = Request {
            id: reply::new_id(),
            sampling: sampling(service, fields)?,
            penalties: penalties(service, fields)?,
            min_new_tokens: min.integer(0..=max_tokens.unwrap_or(u32::MAX))?.unwrap_or(0),
            stop_tokens: stop_tokens(service, fields)?,
            cache_salt: cache_salt(body)?,
            priority: priority.unwrap_or(0),
            client: call.client,
            prefill: pairing::prefill_worker(call)?,
            ..Request::default()
        };
        let reading = Reading {
            stops: stop_strings(fields)?.into(),
            keeps_stop: fields.get("no_stop_trim").is_set()?,
            keeps_special: fields.get("skip_special_tokens").flag()? == Some(false),
            ..Reading::default()
        };
        let seed = fields.first_of(&["seed", "sampling_seed"]);
        let seed = seed.integer(i128::from(i64::MIN)..=i128::from(u64::MAX))?;
        Ok(Self {
            seed: seed.map(|seed| seed as u64),
            request,
            reading,
            n: fields.get("n").integer(1..=MAX_N)?.unwrap_or(1),
            max_tokens,
            default_max_tokens: None,
            fits_output: service.settings.auto_truncate,
        })
    }

    /// Takes the name that the client gave the request, if any. Names reach the log.
    pub fn read_name(&mut self, rid: &Field) -> Result<(), ApiError> {
        if let Some(name) = rid.text()?.filter(|name| !name.is_empty()) {
            if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
                return Err(
                    rid.invalid(format!("must be one line of {MAX_NAME_BYTES} bytes at most"))
                );
            }
            self.request.id = name.into();
        }
        Ok(())
    }

    /// Takes the number of alternatives to report beside each token.
    pub fn read_top_logprobs(&mut self, field: &Field) -> Result<(), ApiError> {
        self.request.sampling.top_logprobs = field.integer(0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        Ok(())
    }

    /// Cuts `prompt`, which came from `field`, to fit if that is allowed, and adds `n` tasks for it.
    pub fn add_tasks(
        &self,
        service: &Service,
        field: &Field,
        prompt: &mut Vec<u32>,
        tasks: &mut Vec<Task>,
    ) -> Result<(), ApiError> {
        if tasks.len() + self.n > MAX_CHOICES {
            return Err(ApiError::invalid("n", format!("times the prompts exceeds {MAX_CHOICES}")));
        }
        let max_new_tokens = self.fit(service, field, prompt)?;
        let copied = tasks.iter().map(|task| copied_bytes(&task.request)).sum::<usize>()
            + self.n * (copied_bytes(&self.request) + size_of_val(&prompt[..]));
        if copied > MAX_COPIED_BYTES {
            let complaint =
                format!("times the size of the prompts exceeds {MAX_COPIED_BYTES} bytes");
            return Err(ApiError::invalid("n", complaint));
        }
        for index in 0..self.n {
            let mut request =
                Request { prompt: prompt.clone(), max_new_tokens, ..self.request.clone() };
            request.min_new_tokens = request.min_new_tokens.min(max_new_tokens);
            request.sampling.seed =
                self.seed.map_or_else(reply::random, |seed| seed.wrapping_add(index as u64));
            if self.n > 1 {
                request.id = format!("{}_{index}", request.id);
            }
            tasks.push(Task { request, reading: self.reading.clone() });
        }
        Ok(())
    }

    /// Returns the output budget.
    fn fit(
        &self,
        service: &Service,
        field: &Field,
        prompt: &mut Vec<u32>,
    ) -> Result<u32, ApiError> {
        let limit = service.context_tokens();
        let needed = match self.max_tokens {
            Some(asked) if !self.fits_output => asked as usize,
            asked => asked.unwrap_or(1).min(1) as usize,
        };
        if service.settings.auto_truncate {
            prompt.truncate(limit.saturating_sub(needed));
        }
        if prompt.is_empty() {
            return Err(field.invalid("must not be empty"));
        }
        if prompt.len() + needed > limit {
            return Err(ApiError::overflow(&field.path, prompt.len(), needed, limit));
        }
        let room = (limit - prompt.len()) as u32;
        Ok(self.max_tokens.or(self.default_max_tokens).map_or(room, |budget| budget.min(room)))
    }
}

fn copied_bytes(request: &Request) -> usize {
    size_of_val(&request.prompt[..])
        + size_of_val(&request.penalties.logit_bias[..])
        + request.grammar.as_ref().map_or(0, |grammar| grammar.lark.len())
}

/// Tokenises `text`, which came from `field`. Far past the context's length it gives up.
pub fn encode(
    service: &Service,
    field: &Field,
    text: &str,
    source: Source,
) -> Result<Vec<u32>, ApiError> {
    let context = service.context_tokens();
    let limit =
        if service.settings.auto_truncate { usize::MAX } else { (2 * context).max(1 << 20) };
    service.text.tokenizer.encode(text, source, limit).map_err(|error| match error {
        EncodeError::TooLong(tokens) => ApiError::overflow(&field.path, tokens, 0, context),
        EncodeError::Failed(_) => field.invalid(format!("is not valid: {error}")),
    })
}

/// The prompts in a field that holds a text, a list of token ids, or a list of either.
pub fn prompts<'a>(field: &Field<'a>) -> Result<Vec<Field<'a>>, ApiError> {
    let is_one = field.value[0].is_number() || field.value.as_array().is_some_and(Vec::is_empty);
    if is_one {
        Ok(vec![field.clone()])
    } else {
        field.clone().required()?.one_or_many(MAX_CHOICES)
    }
}

/// The tokens of one of the [`prompts`], for `request`.
pub fn prompt_tokens(
    service: &Service,
    request: &Request,
    prompt: &Field,
) -> Result<Vec<u32>, ApiError> {
    let Some(text) = prompt.value.as_str() else { return prompt.token_ids(service.text.vocab) };
    super::shedding::check(service, request, text, Source::Framed)?;
    encode(service, prompt, text, Source::Framed)
}

fn sampling(service: &Service, fields: &Field) -> Result<SamplingParams, ApiError> {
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

fn penalties(service: &Service, fields: &Field) -> Result<Penalties, ApiError> {
    let vocab = service.text.vocab;
    let biases = fields.get("logit_bias");
    let mut logit_bias = BTreeMap::new();
    for key in biases.object()?.into_iter().flat_map(|biases| biases.keys()) {
        let id = key.parse::<u32>().ok().filter(|&id| id < vocab);
        let id =
            id.ok_or_else(|| biases.invalid(format!("must have token ids below {vocab} as keys")))?;
        logit_bias.extend(biases.get(key).number(-100.0..=100.0)?.map(|bias| (id, bias)));
    }
    let repetition = fields.get("repetition_penalty").number(0.01..=2.0)?;
    Ok(Penalties {
        frequency: fields.get("frequency_penalty").number(-2.0..=2.0)?.unwrap_or(0.0),
        presence: fields.get("presence_penalty").number(-2.0..=2.0)?.unwrap_or(0.0),
        repetition: repetition.or(service.settings.sampling.repetition_penalty).unwrap_or(1.0),
        logit_bias: logit_bias.into_iter().collect(),
    })
}

/// If a request has both of SGLang's fields, both go into its cache salt.
fn cache_salt(body: &Field) -> Result<String, ApiError> {
    let mut salts = Vec::new();
    for field in [body.get("cache_salt"), body.get("extra_key")] {
        salts.extend(bounded_text(&field, MAX_SALT_BYTES)?.filter(|salt| !salt.is_empty()));
    }
    Ok(salts.join("\n"))
}

fn stop_tokens(service: &Service, fields: &Field) -> Result<Vec<u32>, ApiError> {
    let field = fields.get("stop_token_ids");
    let mut tokens = field.token_ids(service.text.vocab)?;
    if tokens.len() > MAX_STOP_TOKENS {
        return Err(field.invalid(format!("may have at most {MAX_STOP_TOKENS} items")));
    }
    if !fields.get("ignore_eos").is_set()? {
        tokens.extend(&service.text.end_tokens);
    }
    Ok(tokens)
}

fn stop_strings(fields: &Field) -> Result<Vec<StopString>, ApiError> {
    let mut stops = Vec::new();
    for field in fields.first_of(&["stop", "stop_sequences"]).one_or_many(MAX_STOPS)? {
        stops.extend(bounded_text(&field, MAX_STOP_BYTES)?.and_then(StopString::new));
    }
    Ok(stops)
}

fn bounded_text<'a>(field: &Field<'a>, most: usize) -> Result<Option<&'a str>, ApiError> {
    match field.text()? {
        Some(text) if text.len() > most => Err(field.invalid(format!("exceeds {most} bytes"))),
        text => Ok(text),
    }
}
