//! OpenAI's Completions: raw prompts, with `echo` and its older form of logprobs.

use std::{iter, sync::Arc};

use serde_json::{Value, json};

use super::{
    Envelope,
    logprobs::{Placed, Speller},
    offsets::Offsets,
    with_finish,
};
use crate::{
    api::{
        Service,
        call::{Action, Call},
        choice::{Choice, News},
        conversation::{BUDGETS, read_format, text_grammar},
        error::ApiError,
        field::Field,
        lazy::Json,
        options::{self, Options},
        reply::Events,
        submission::{Submission, Writer},
        tokens::Tokens,
    },
    request::Token,
    text::{
        output::PartKind,
        tokenizer::{Decoder, Source},
    },
};

pub fn completions(call: &Call) -> Result<Action, ApiError> {
    let (service, body) = (call.service, &call.body);
    body.refuse(&["suffix"])?;
    body.refuse(BUDGETS)?;
    let mut options = Options::read(call, body, &[Speller::FIELDS, &["echo"]].concat())?;
    options.default_max_tokens.get_or_insert(16);
    options.request.grammar =
        text_grammar(service, read_format(Some(&body.get("response_format")), body)?)?;
    let logprobs = body.get("logprobs");
    let top = match logprobs.value.as_bool() {
        // Clients that are written for Chat send a flag here.
        Some(is_wanted) => is_wanted.then_some(0),
        None => options.read_top_logprobs(&logprobs)?,
    };
    let mut writer = CompletionWriter {
        envelope: Envelope::read(call, &mut options, "cmpl-", ["text_completion"; 2])?,
        logprobs: Speller::for_output(call, &mut options, top)?,
        prompt_logprobs: Speller::for_prompt(call, &mut options)?,
        cursors: Vec::new(),
    };
    let echoes = body.get("echo").is_set()?;
    let scores_echo = echoes && top.is_some();
    let scored_for = if scores_echo { "echo" } else { "prompt_logprobs" };
    let is_framed = body.get("add_special_tokens").flag()?.unwrap_or(true);
    let source = if is_framed { Source::Framed } else { Source::Bare };

    let mut tasks = Vec::new();
    let prompts = options::prompts(&body.get("prompt"))?;
    for (index, prompt) in prompts.iter().enumerate() {
        if prompts.len() > 1 {
            options.request.id = format!("{}_{index}", writer.envelope.id);
        }
        let mut tokens = options::prompt_tokens(service, &options.request, prompt, source)?;
        let given_tokens = tokens.len();
        let added = options.add_tasks(service, prompt, &mut tokens, &mut tasks)?;
        if scores_echo || writer.prompt_logprobs.is_some() {
            options.score(&mut tasks[added], 0, scored_for)?;
        }
        let skips_special = !options.reading.keeps_special;
        let echo = match prompt.value.as_str() {
            _ if !echoes => None,
            Some(text) if !scores_echo && tokens.len() == given_tokens => {
                Some(Echo { text: text.into(), first_token: tokens[0], offsets: [].into() })
            }
            // A special token that the text spells is part of it, but the tokenizer's own are not.
            Some(_) => {
                let frame = frame_tokens(service, prompt, source, &tokens)?;
                Some(Echo::decode(service, &tokens, frame, false))
            }
            None => Some(Echo::decode(service, &tokens, 0, skips_special)),
        };
        let chars = echo.as_ref().map_or(0, |echo| echo.text.chars().count());
        let decoder = Decoder::new(false, skips_special);
        let offsets = Offsets::new(service.text.tokenizer.clone(), decoder, chars);
        writer.cursors.resize(tasks.len(), Cursor { echo, offsets, chars, waiting: Vec::new() });
    }
    Ok(Action::Run(Submission { tasks, writer: Box::new(writer), stream: options.stream }))
}

/// How many of `tokens` the tokenizer put before the text, such as BOS.
fn frame_tokens(
    service: &Service,
    prompt: &Field,
    source: Source,
    tokens: &[u32],
) -> Result<usize, ApiError> {
    let frame = options::encode(service, prompt, "", source)?;
    Ok(iter::zip(frame, tokens).take_while(|(added, token)| added == *token).count())
}

struct CompletionWriter {
    envelope: Envelope,
    logprobs: Option<Speller>,
    prompt_logprobs: Option<Speller>,
    /// By choice.
    cursors: Vec<Cursor>,
}

#[derive(Clone)]
struct Cursor {
    /// The prompt, until it has been written.
    echo: Option<Echo>,
    offsets: Offsets,
    /// The length of the text so far, with the echo.
    chars: usize,
    /// Tokens that begin in text which is held back, because it may be a stop string.
    waiting: Vec<Placed>,
}

#[derive(Clone)]
struct Echo {
    text: Arc<str>,
    /// It has no logprob, so it is not among the scored tokens.
    first_token: u32,
    /// For each token.
    offsets: Arc<[u32]>,
}

impl Echo {
    /// The text is what the model read, so that every offset is true even if the prompt was cut or
    /// normalised. It leaves out the first `frame` tokens.
    fn decode(service: &Service, tokens: &[u32], frame: usize, skips_special: bool) -> Self {
        let (tokenizer, shown) = (&service.text.tokenizer, &tokens[frame..]);
        let mut offsets = Offsets::new(tokenizer.clone(), Decoder::new(true, skips_special), 0);
        let offsets = shown.iter().map(|&id| offsets.place(id) as u32);
        Self {
            text: tokenizer.decode(shown, skips_special).into(),
            first_token: tokens[0],
            offsets: iter::repeat_n(0, frame).chain(offsets).collect(),
        }
    }

    fn placed(self, scored: &Arc<Tokens>) -> impl Iterator<Item = Placed> + Clone + use<> {
        let first = Token { id: self.first_token, ..Token::default() };
        let tokens = iter::once(first).chain(scored.range(0..scored.len())).enumerate();
        tokens.map(move |(index, token)| Placed {
            offset: self.offsets[index] as usize,
            token,
            is_scored: index > 0,
        })
    }
}

impl Writer for CompletionWriter {
    fn whole(&mut self, choices: &[Choice]) -> Json {
        let spell = |(index, choice): (usize, &Choice)| {
            let scored = &choices[index - index % self.envelope.choices_per_prompt].scored;
            let (text, cursor) = (choice.joined(&PartKind::Text), &self.cursors[index]);
            let (mut offsets, end) = (cursor.offsets.clone(), cursor.chars + text.chars().count());
            // The tokens of a stop string that was left out stand at the end.
            let placed = choice.shown_tokens(0..choice.tokens.len()).map(move |token| Placed {
                offset: offsets.place(token.id).min(end),
                token,
                is_scored: true,
            });
            let spelled = self.spell(index, choice, scored, cursor.echo.clone(), text, placed);
            match &self.prompt_logprobs {
                Some(speller) => spelled.with("prompt_logprobs", speller.prompt(scored)),
                None => spelled,
            }
        };
        self.envelope.whole(choices.iter().enumerate().map(spell).collect(), choices)
    }

    fn advance(&mut self, index: usize, choice: &Choice, news: News, out: &mut Events) {
        let (text, cursor) = (choice.new_text(&news), &mut self.cursors[index]);
        let mut ready = Vec::new();
        if self.logprobs.is_some() {
            cursor.chars += text.chars().count();
            for token in choice.shown_tokens(news.tokens) {
                let offset = cursor.offsets.place(token.id);
                cursor.waiting.push(Placed { offset, token, is_scored: true });
            }
            if choice.finish.is_some() {
                cursor.waiting.iter_mut().for_each(|at| at.offset = at.offset.min(cursor.chars));
            }
            let count = cursor.waiting.partition_point(|at| at.offset <= cursor.chars);
            ready.extend(cursor.waiting.drain(..count));
        }
        if !text.is_empty() || !ready.is_empty() || choice.finish.is_some() {
            let echo = cursor.echo.take();
            let spelled = self.spell(index, choice, &choice.scored, echo, text, ready.into_iter());
            self.envelope.chunk(spelled, Some(choice), out);
        }
    }

    /// Benchmarks count any chunk of this route as a token, so a keep-alive must not be a chunk.
    fn keep_alive(&mut self, out: &mut Events) {
        out.comment();
    }

    fn end(&mut self, choices: &[Choice], out: &mut Events) {
        self.envelope.end(choices, out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        super::fail(error, out);
    }
}

impl CompletionWriter {
    /// Formats a stretch of a choice, after its prompt if there is an `echo`.
    fn spell(
        &self,
        index: usize,
        choice: &Choice,
        scored: &Arc<Tokens>,
        echo: Option<Echo>,
        text: String,
        placed: impl Iterator<Item = Placed> + Clone + Send + 'static,
    ) -> Json {
        let text = match echo.as_ref().map(|echo| echo.text.clone()) {
            Some(prompt) => Json::Later(Box::new(move || format!("{prompt}{text}").into())),
            None => Value::from(text).into(),
        };
        let spelled = with_finish(json!({"index": index, "text": null, "logprobs": null}), choice);
        let spelled = Json::from(spelled).with("text", text);
        let Some(speller) = &self.logprobs else { return spelled };
        let prompt = echo.map(|echo| echo.placed(scored)).into_iter().flatten();
        spelled.with("logprobs", speller.completion(prompt.chain(placed)))
    }
}
