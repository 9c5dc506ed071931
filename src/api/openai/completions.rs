//! OpenAI's Completions: raw prompts, with `echo` and its older form of logprobs.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{Envelope, token_text, with_finish};
use crate::{
    api::{
        call::{Action, Call},
        choice::{Choice, News},
        conversation::{read_format, text_grammar},
        error::ApiError,
        options::{self, Options},
        reply::Events,
        submission::{Submission, Writer},
    },
    request::Token,
    text::{output::PartKind, tokenizer::Tokenizer},
};

pub fn completions(call: &Call) -> Result<Action, ApiError> {
    let (service, body) = (call.service, &call.body);
    body.refuse(&["suffix"])?;
    let mut options = Options::read(call, body)?;
    let best_of = body.get("best_of");
    if best_of.integer(1..=usize::MAX)?.is_some_and(|best_of| best_of > options.n) {
        return Err(best_of.invalid("is not supported above `n`"));
    }
    options.default_max_tokens = Some(16);
    options.request.grammar =
        text_grammar(service, read_format(Some(&body.get("response_format")), body)?)?;
    // Clients that are written for Chat send a flag here.
    let logprobs = body.get("logprobs");
    if !logprobs.value.is_boolean() {
        options.read_top_logprobs(&logprobs)?;
    }
    let logprobs = !logprobs.is_absent() && logprobs.value != false;
    let echo = body.get("echo").is_set()?;
    options.request.score_prompt_from = (echo && logprobs).then_some(0);
    let envelope = Envelope::read(call, &mut options, "cmpl-", ["text_completion"; 2])?;

    let tokenizer = service.text.tokenizer.clone();
    let (mut tasks, mut cursors) = (Vec::new(), Vec::new());
    let prompts = options::prompts(&body.get("prompt"))?;
    for (index, prompt) in prompts.iter().enumerate() {
        if prompts.len() > 1 {
            options.request.id = format!("{}_{index}", envelope.id);
        }
        let mut tokens = options::prompt_tokens(service, &options.request, prompt)?;
        options.add_tasks(service, prompt, &mut tokens, &mut tasks)?;
        let text = || match prompt.value.as_str() {
            Some(text) => text.into(),
            None => tokenizer.decode(&tokens, !options.reading.keeps_special).into(),
        };
        let echo = echo.then(|| Echo { text: text(), first_token: tokens[0] });
        cursors.resize(tasks.len(), Cursor { echo, offset: 0 });
    }
    let writer = Box::new(CompletionWriter { envelope, tokenizer, logprobs, cursors });
    Ok(Action::Run(Submission { tasks, writer, stream: body.get("stream").is_set()? }))
}

struct CompletionWriter {
    envelope: Envelope,
    tokenizer: Arc<Tokenizer>,
    logprobs: bool,
    /// By choice.
    cursors: Vec<Cursor>,
}

#[derive(Clone)]
struct Cursor {
    /// The prompt, until it has been written.
    echo: Option<Echo>,
    /// The characters that the tokens so far have begun.
    offset: usize,
}

#[derive(Clone)]
struct Echo {
    text: Arc<str>,
    /// It has no logprob, so it is not among the scored tokens.
    first_token: u32,
}

impl Writer for CompletionWriter {
    fn whole(&mut self, choices: &[Choice]) -> Value {
        let spelled = choices.iter().enumerate().map(|(index, choice)| {
            let tokens = choice.shown_tokens(0..choice.tokens.len()).collect();
            self.spell(index, choice, choice.joined(&PartKind::Text), tokens)
        });
        let spelled = spelled.collect();
        self.envelope.whole(spelled, choices)
    }

    fn advance(&mut self, index: usize, choice: &Choice, news: News, out: &mut Events) {
        let text = choice.new_text(&news);
        let tokens: Vec<_> = choice.shown_tokens(news.tokens).collect();
        if !text.is_empty() || (self.logprobs && !tokens.is_empty()) || choice.finish.is_some() {
            let spelled = self.spell(index, choice, text, tokens);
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
    /// Formats the next stretch of a choice, after the prompt if that is still to be echoed.
    fn spell(
        &mut self,
        index: usize,
        choice: &Choice,
        mut text: String,
        tokens: Vec<&Token>,
    ) -> Value {
        let mut entries = Vec::new();
        if let Some(echo) = self.cursors[index].echo.take() {
            text.insert_str(0, &echo.text);
            entries.push((echo.first_token, None));
            entries.extend(choice.scored.iter().map(|token| (token.id, Some(token))));
        }
        entries.extend(tokens.into_iter().map(|token| (token.id, Some(token))));
        let logprobs = self.logprobs.then(|| self.spell_logprobs(index, &entries));
        with_finish(json!({"index": index, "text": text, "logprobs": logprobs}), choice)
    }

    fn spell_logprobs(&mut self, index: usize, entries: &[(u32, Option<&Token>)]) -> Value {
        let tokenizer = &*self.tokenizer;
        let offset = &mut self.cursors[index].offset;
        let offsets = entries.iter().map(|(id, _)| {
            let begun = tokenizer.bytes(*id).iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
            std::mem::replace(offset, *offset + begun)
        });
        // As OpenAI does, it adds the token itself if that is not among the likeliest.
        let top = |token: &Token| {
            let mut spelled = Map::new();
            for &(id, logprob) in token.top.iter().chain([&(token.id, token.logprob)]) {
                spelled.entry(token_text(tokenizer, id)).or_insert(logprob.into());
            }
            spelled
        };
        json!({
            "tokens": entries.iter().map(|(id, _)| token_text(tokenizer, *id)).collect::<Value>(),
            "token_logprobs": entries.iter().map(|(_, t)| t.map(|t| t.logprob)).collect::<Value>(),
            "top_logprobs": entries.iter().map(|(_, token)| token.map(top)).collect::<Value>(),
            "text_offset": offsets.collect::<Value>(),
        })
    }
}
