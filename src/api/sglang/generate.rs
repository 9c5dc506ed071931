//! SGLang's `/generate`: text or token ids in, one prompt or a batch.

use std::{ops::Range, sync::Arc, time::Instant};

use serde_json::{Value, json};

use super::weight_version;
use crate::{
    api::{
        call::{Action, Call},
        choice::{ABORTED, Choice, Finish, News},
        conversation::{BUDGETS, read_format, text_grammar},
        error::{ApiError, Kind},
        field::Field,
        lazy::Json,
        openai,
        options::{self, Options},
        reply::{self, Events},
        submission::{Submission, Writer},
        tokens::{Keep, Tokens},
    },
    request::Token,
    text::{
        output::PartKind,
        tokenizer::{Source, Tokenizer},
    },
};

const UNSUPPORTED: &[&str] =
    &["input_embeds", "image_data", "video_data", "audio_data", "require_reasoning"];

/// An event that repeats everything so far may have this many token ids and logprobs for each token
/// that is new in it. A long stream's events therefore thin out, and its cost for each token is bounded.
const REPEATS_PER_TOKEN: usize = 4096;

pub fn generate(call: &Call) -> Result<Action, ApiError> {
    let (service, body) = (call.service, &call.body);
    body.refuse(UNSUPPORTED)?;
    body.refuse(BUDGETS)?;
    if body.get("text").is_absent() == body.get("input_ids").is_absent() {
        return Err(ApiError::new(Kind::Invalid, "Send exactly one of `text` and `input_ids`."));
    }
    let input = body.first_of(&["text", "input_ids"]);
    let prompts = options::prompts(&input)?;
    let is_batch = prompts[0].path != input.path;
    let (mut tasks, mut cursors, allowance) = (Vec::new(), Vec::new(), service.pool.allowance());
    let incremental = service.settings.incremental_output;
    let params = body.get("sampling_params");
    let shared = (!params.value.is_array()).then(|| read_options(call, &params)).transpose()?;
    for (index, prompt) in prompts.iter().enumerate() {
        let field = |name: &str| for_prompt(body.get(name), index, prompts.len());
        let mut options = match &shared {
            Some(shared) => shared.clone(),
            None => read_options(call, &field("sampling_params")?)?,
        };
        options.allowance = allowance.clone();
        options.request.id = reply::new_id();
        options.read_name(&field("rid")?)?;
        if is_batch && body.value["rid"].is_string() {
            options.request.id += &format!("_{index}");
        }
        let top = options.read_top_logprobs(&field("top_logprobs_num")?)?.unwrap_or(0);
        let wanted = field("return_logprob")?.is_set()?;
        match (wanted, incremental) {
            (false, _) => options.request.sampling.top_logprobs = 0,
            (true, true) => options.report_logprobs(),
            (true, false) => options.keep = Keep::All,
        }
        let mut tokens = match input.path.as_str() {
            "text" => {
                prompt.required_text()?;
                options::prompt_tokens(service, &options.request, prompt, Source::Framed)?
            }
            _ => prompt.token_ids(service.text.vocab)?,
        };
        let start = field("logprob_start_len")?.integer(-1..=tokens.len() as i64)?;
        let added = options.add_tasks(service, prompt, &mut tokens, &mut tasks)?;

        // As in SGLang, the token at the start is listed without a logprob.
        let start = start.and_then(|start| usize::try_from(start).ok()).filter(|_| wanted);
        let scorer = added.start;
        if let Some(from) = start.map(|start| start + 1).filter(|&from| from < tokens.len()) {
            options.score(&mut tasks[added], from, "logprob_start_len")?;
        }
        let first_token = start.and_then(|start| tokens.get(start).copied());
        let logprobs = wanted.then_some(Logprobs { first_token, top });
        cursors.resize(tasks.len(), Cursor { logprobs, scorer, written_tokens: 0 });
    }
    let writer = Box::new(GenerateWriter {
        tokenizer: service.text.tokenizer.clone(),
        spells_tokens: body.get("return_text_in_logprobs").is_set()?,
        cache_details: body.get("return_cached_tokens_details").is_set()?,
        incremental,
        is_batch: is_batch || tasks.len() > 1,
        started: Instant::now(),
        weight_version: weight_version(service).into(),
        cursors,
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
    let mut options = Options::read(call, params, &[])?;
    // Here an explicit null differs from absence: it asks for the rest of the context.
    if params.value.get("max_new_tokens").is_none() {
        options.default_max_tokens.get_or_insert(128);
    }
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
    cursors: Vec<Cursor>,
}

#[derive(Clone, Copy)]
struct Cursor {
    logprobs: Option<Logprobs>,
    /// The choice that scores this one's prompt for a whole reply.
    scorer: usize,
    /// How long the output was at the last event.
    written_tokens: usize,
}

#[derive(Clone, Copy)]
struct Logprobs {
    /// The prompt's token at `logprob_start_len`.
    first_token: Option<u32>,
    top: usize,
}

impl Cursor {
    /// Whether enough is new for an event that repeats everything.
    fn is_due(&self, choice: &Choice) -> bool {
        let (tokens, written) = (choice.tokens.len(), self.written_tokens);
        let scores = self.logprobs.map_or(0, |l| (choice.scored.len() + tokens) * (1 + l.top));
        written == 0 || (tokens - written) * REPEATS_PER_TOKEN >= tokens + scores
    }
}

impl Writer for GenerateWriter {
    fn whole(&mut self, choices: &[Choice]) -> Json {
        let result = |(index, choice)| {
            let cursor: &Cursor = &self.cursors[index];
            self.so_far(index, choice, &choices[cursor.scorer].scored)
        };
        let mut results: Vec<_> = choices.iter().enumerate().map(result).collect();
        results.pop_if(|_| !self.is_batch).unwrap_or_else(|| results.into())
    }

    fn advance(&mut self, index: usize, choice: &Choice, news: News, out: &mut Events) {
        let cursor = &mut self.cursors[index];
        let is_due = !news.tokens.is_empty() && (self.incremental || cursor.is_due(choice));
        if !is_due && choice.finish.is_none() {
            return;
        }
        cursor.written_tokens = choice.tokens.len();
        let result = match self.incremental {
            true => self.result(index, choice, &choice.scored, choice.new_text(&news), news.tokens),
            false => self.so_far(index, choice, &choice.scored),
        };
        out.data(if self.is_batch { result.with("index", json!(index)) } else { result });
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
    fn so_far(&self, index: usize, choice: &Choice, scored: &Arc<Tokens>) -> Json {
        self.result(index, choice, scored, choice.joined(&PartKind::Text), 0..choice.tokens.len())
    }

    fn result(
        &self,
        index: usize,
        choice: &Choice,
        scored: &Arc<Tokens>,
        text: String,
        tokens: Range<usize>,
    ) -> Json {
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
        let mut meta = Json::from(meta);
        if let Some(Logprobs { first_token, top }) = self.cursors[index].logprobs {
            if tokens.start == 0 {
                let scored = scored.range(0..scored.len());
                meta = self.with_logprobs(meta, "input", first_token, scored, top > 0);
            }
            let output = choice.tokens.range(tokens.clone());
            meta = self.with_logprobs(meta, "output", None, output, top > 0);
        }
        let output = choice.tokens.clone();
        let ids = Json::list(tokens.map(move |index| json!(output.ids()[index])));
        Json::from(json!({"text": text})).with("output_ids", ids).with("meta_info", meta)
    }

    fn with_logprobs(
        &self,
        meta: Json,
        side: &str,
        unscored: Option<u32>,
        tokens: impl Iterator<Item = Token> + Clone + Send + 'static,
        has_top: bool,
    ) -> Json {
        let tokenizer = self.spells_tokens.then(|| self.tokenizer.clone());
        let entry = move |id: u32, logprob: Option<f32>| {
            json!([logprob, id, tokenizer.as_ref().map(|t| String::from_utf8_lossy(t.bytes(id)))])
        };
        let own = tokens.clone().map(|token| (token.id, Some(token.logprob)));
        let (own, spell) = (unscored.map(|id| (id, None)).into_iter().chain(own), entry.clone());
        let own = Json::list(own.map(move |(id, logprob)| spell(id, logprob)));
        let meta = meta.with(&format!("{side}_token_logprobs"), own);
        if !has_top {
            return meta;
        }
        let top = move |token: Token| token.top.iter().map(|&(id, p)| entry(id, Some(p))).collect();
        let top = unscored.map(|_| Value::Null).into_iter().chain(tokens.map(top));
        meta.with(&format!("{side}_top_logprobs"), Json::list(top))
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
