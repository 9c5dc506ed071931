//! SGLang's `/generate`: text or token ids in, one prompt or a batch.

use std::{ops::Range, sync::Arc, time::Instant};

use serde_json::{Value, json};

use super::{OneOrBatch, weight_version};
use crate::{
    api::{
        call::{Action, Call},
        choice::{ABORTED, Choice, Finish, News},
        conversation::{read_format, text_grammar},
        error::{ApiError, Kind},
        field::Field,
        openai,
        options::{self, Options},
        reply::{self, Events},
        submission::{Submission, Writer},
    },
    request::Token,
    text::{output::PartKind, tokenizer::Tokenizer},
};

const UNSUPPORTED: &[&str] = &[
    "input_embeds",
    "image_data",
    "video_data",
    "audio_data",
    "token_ids_logprob",
    "return_flat_raw_top_logprobs",
    "require_reasoning",
];

pub fn generate(call: &Call) -> Result<Action, ApiError> {
    let (service, body) = (call.service, &call.body);
    body.refuse(UNSUPPORTED)?;
    if body.get("text").is_absent() == body.get("input_ids").is_absent() {
        return Err(ApiError::new(Kind::Invalid, "Send exactly one of `text` and `input_ids`."));
    }
    let input = body.first_of(&["text", "input_ids"]);
    let prompts = options::prompts(&input)?;
    let is_batch = prompts[0].path != input.path;
    let (mut tasks, mut logprobs) = (Vec::new(), Vec::new());
    let params = body.get("sampling_params");
    let shared = (!params.value.is_array()).then(|| read_options(call, &params)).transpose()?;
    for (index, prompt) in prompts.iter().enumerate() {
        let field = |name: &str| for_prompt(body.get(name), index, prompts.len());
        let mut options = match &shared {
            Some(shared) => shared.clone(),
            None => read_options(call, &field("sampling_params")?)?,
        };
        options.request.id = reply::new_id();
        options.read_name(&field("rid")?)?;
        if is_batch && body.value["rid"].is_string() {
            options.request.id += &format!("_{index}");
        }
        options.read_top_logprobs(&field("top_logprobs_num")?)?;
        let mut tokens = match input.path.as_str() {
            "text" => {
                prompt.required_text()?;
                options::prompt_tokens(service, &options.request, prompt)?
            }
            _ => prompt.token_ids(service.text.vocab)?,
        };
        let start = field("logprob_start_len")?.integer(-1..=tokens.len() as i64)?;
        let first_task = tasks.len();
        options.add_tasks(service, prompt, &mut tokens, &mut tasks)?;

        // As in SGLang, the token at the start is listed without a logprob.
        let wanted = field("return_logprob")?.is_set()?;
        let start = start.and_then(|start| usize::try_from(start).ok()).filter(|_| wanted);
        let score_from = start.map(|start| start + 1).filter(|&from| from < tokens.len());
        for task in &mut tasks[first_task..] {
            task.request.score_prompt_from = score_from.map(|from| from as u32);
        }
        let first_token = start.and_then(|start| tokens.get(start).copied());
        let has_top = options.request.sampling.top_logprobs > 0;
        logprobs.resize(tasks.len(), wanted.then_some(Logprobs { first_token, has_top }));
    }
    let writer = Box::new(GenerateWriter {
        tokenizer: service.text.tokenizer.clone(),
        spells_tokens: body.get("return_text_in_logprobs").is_set()?,
        cache_details: body.get("return_cached_tokens_details").is_set()?,
        incremental: service.settings.incremental_output,
        is_batch: is_batch || tasks.len() > 1,
        started: Instant::now(),
        weight_version: weight_version(service).into(),
        logprobs,
    });
    Ok(Action::Run(Submission { tasks, writer, stream: body.get("stream").is_set()? }))
}

/// A field that holds one value for all the prompts, or a list with one for each.
fn for_prompt(field: Field<'_>, index: usize, prompts: usize) -> Result<Field<'_>, ApiError> {
    match field.value {
        Value::Array(values) if values.len() == prompts => {
            Ok(Field { value: &values[index], path: format!("{}[{index}]", field.path) })
        }
        Value::Array(_) => Err(field.invalid("must have one item for each prompt")),
        _ => Ok(field),
    }
}

fn read_options(call: &Call, params: &Field) -> Result<Options, ApiError> {
    params.object()?;
    let mut options = Options::read(call, params)?;
    // Here an explicit null differs from absence: it asks for the rest of the context.
    options.default_max_tokens = params.value.get("max_new_tokens").is_none().then_some(128);
    options.request.grammar = text_grammar(call.service, read_format(None, params)?)?;
    Ok(options)
}

struct GenerateWriter {
    tokenizer: Arc<Tokenizer>,
    spells_tokens: bool,
    cache_details: bool,
    incremental: bool,
    is_batch: bool,
    started: Instant,
    weight_version: String,
    /// By choice.
    logprobs: Vec<Option<Logprobs>>,
}

#[derive(Clone, Copy)]
struct Logprobs {
    /// The prompt's token at `logprob_start_len`.
    first_token: Option<u32>,
    has_top: bool,
}

impl Writer for GenerateWriter {
    fn whole(&mut self, choices: &[Choice]) -> Value {
        let results = choices.iter().enumerate().map(|(index, choice)| self.so_far(index, choice));
        OneOrBatch::new(self.is_batch, results.collect()).into()
    }

    fn advance(&mut self, index: usize, choice: &Choice, news: News, out: &mut Events) {
        if news.tokens.is_empty() && choice.finish.is_none() {
            return;
        }
        let mut result = match self.incremental {
            true => self.result(index, choice, choice.new_text(&news), news.tokens),
            false => self.so_far(index, choice),
        };
        if self.is_batch {
            result["index"] = index.into();
        }
        out.data(&result);
    }

    fn keep_alive(&mut self, out: &mut Events) {
        out.comment();
    }

    fn end(&mut self, _: &[Choice], out: &mut Events) {
        out.done();
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        openai::fail(error, out);
    }
}

impl GenerateWriter {
    fn so_far(&self, index: usize, choice: &Choice) -> Value {
        self.result(index, choice, choice.joined(&PartKind::Text), 0..choice.tokens.len())
    }

    fn result(&self, index: usize, choice: &Choice, text: String, tokens: Range<usize>) -> Value {
        let mut meta = json!({
            "id": choice.name,
            "prompt_tokens": choice.prompt_tokens,
            "completion_tokens": choice.tokens.len(),
            "cached_tokens": choice.cached_tokens(),
            "finish_reason": finish_reason(choice),
            "weight_version": self.weight_version,
        });
        if self.cache_details {
            meta["cached_tokens_details"] = json!(choice.cached);
        }
        if choice.finish.is_some() {
            meta["e2e_latency"] = self.started.elapsed().as_secs_f64().into();
        }
        let (from_start, tokens) = (tokens.start == 0, &choice.tokens[tokens]);
        if let Some(Logprobs { first_token, has_top }) = self.logprobs[index] {
            if from_start {
                self.add_logprobs(&mut meta, "input", first_token, &choice.scored, has_top);
            }
            self.add_logprobs(&mut meta, "output", None, tokens, has_top);
        }
        let mut result = json!({"text": text});
        result["output_ids"] = tokens.iter().map(|token| token.id).collect();
        result["meta_info"] = meta;
        result
    }

    fn add_logprobs(
        &self,
        meta: &mut Value,
        side: &str,
        unscored: Option<u32>,
        tokens: &[Token],
        has_top: bool,
    ) {
        let entry = |id: u32, logprob: Option<f32>| {
            let text =
                self.spells_tokens.then(|| String::from_utf8_lossy(self.tokenizer.bytes(id)));
            json!([logprob, id, text])
        };
        let scored = tokens.iter().map(|token| entry(token.id, Some(token.logprob)));
        meta[format!("{side}_token_logprobs")] =
            unscored.map(|id| entry(id, None)).into_iter().chain(scored).collect();
        if has_top {
            let top = |token: &Token| token.top.iter().map(|&(id, p)| entry(id, Some(p))).collect();
            meta[format!("{side}_top_logprobs")] =
                unscored.map(|_| Value::Null).into_iter().chain(tokens.iter().map(top)).collect();
        }
    }
}

fn finish_reason(choice: &Choice) -> Value {
    match choice.finish {
        None => Value::Null,
        Some(Finish::Length) => json!({"type": "length", "length": choice.tokens.len()}),
        Some(Finish::Aborted) => {
            json!({"type": "abort", "message": ABORTED, "status_code": null, "err_type": null})
        }
        Some(_) => json!({"type": "stop", "matched": choice.matched_stop()}),
    }
}
