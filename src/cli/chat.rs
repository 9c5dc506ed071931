//! `weir chat`: a terminal client for a running server.

use std::{
    io::{self, IsTerminal, Write},
    time::Instant,
};

use anyhow::Context;
use clap::Args;
use serde_json::{Value, json};

use super::{endpoint::EndpointFlags, interrupt::Catch};
use crate::{
    config::value::non_negative,
    loadgen::endpoint::{Endpoint, printable},
};

pub const EXAMPLES: &str = "\
Each line is a message. Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves.

Examples:
  weir chat
  weir chat http://router:30000 --thinking --temperature 0.6
  echo 'What is a weir?' | weir chat --max-tokens 50";

const DIM: &str = "\x1b[2m";
const PLAIN: &str = "\x1b[0m";

#[derive(Args)]
pub struct ChatFlags {
    #[command(flatten)]
    endpoint: EndpointFlags,

    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,

    /// How freely to sample; 0 is greedy [default: the server's]
    #[arg(long, value_name = "T", value_parser = non_negative)]
    temperature: Option<f64>,

    /// The longest reply [default: the rest of the context]
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<u32>,

    /// Ask the model to think before it answers
    #[arg(long)]
    thinking: bool,
}

pub fn run(flags: &ChatFlags) -> anyhow::Result<()> {
    let endpoint = flags.endpoint.client(None);
    let interactive = io::stdin().is_terminal();
    let model = endpoint.model()?;
    if interactive {
        let (model, url) = (printable(&model), &endpoint.base);
        writeln!(io::stderr(), "{model} at {url}. /clear starts afresh; Ctrl-D leaves.")?;
    }
    let system = flags.system.iter().map(|text| json!({"role": "system", "content": text}));
    let mut messages: Vec<_> = system.collect();
    let fixed_messages = messages.len();
    let mut lines = io::stdin().lines();
    loop {
        if interactive {
            write!(io::stderr(), "> ")?;
        }
        let line = lines.next().transpose().context("cannot read standard input")?;
        let Some(line) = line else {
            // The shell's prompt should not follow ours.
            return Ok(write!(io::stderr(), "{}", if interactive { "\n" } else { "" })?);
        };
        let line = crate::bom::strip(&line);
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/clear" => messages.truncate(fixed_messages),
            _ => {
                messages.push(json!({"role": "user", "content": line}));
                match answer(&endpoint, flags, &model, &messages, interactive.then(Catch::new)) {
                    Ok(answer) => messages.push(answer),
                    Err(error) if interactive && !super::is_closed_output(&error) => {
                        writeln!(io::stderr(), "error: {error:#}")?;
                        messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// Prints the answer as it comes, and returns it as a message. Ctrl-C ends it early, if `ctrl_c`.
fn answer(
    endpoint: &Endpoint,
    flags: &ChatFlags,
    model: &str,
    messages: &[Value],
    ctrl_c: Option<Catch>,
) -> anyhow::Result<Value> {
    let request = json!({
        "model": model,
        "messages": messages,
        "temperature": flags.temperature,
        "max_tokens": flags.max_tokens,
        "thinking": flags.thinking.then_some(true),
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let (started, mut content, mut tokens) = (Instant::now(), String::new(), None);
    let (dim, plain) = if io::stderr().is_terminal() { (DIM, PLAIN) } else { ("", "") };
    let mut reasoning = false;
    for chunk in endpoint.events("/v1/chat/completions", request.to_string())? {
        if ctrl_c.as_ref().is_some_and(Catch::has_caught) {
            writeln!(io::stderr(), "\n{dim}stopped{plain}")?;
            return Ok(json!({"role": "assistant", "content": content}));
        }
        let chunk = chunk?;
        let delta = &chunk["choices"][0]["delta"];
        if let Some(text) = delta["reasoning_content"].as_str() {
            write!(io::stderr(), "{dim}{}{plain}", printable(text))?;
            reasoning = true;
        }
        if let Some(text) = delta["content"].as_str() {
            if std::mem::take(&mut reasoning) {
                writeln!(io::stderr())?;
            }
            write!(io::stdout(), "{}", printable(text)).and_then(|()| io::stdout().flush())?;
            content.push_str(text);
        }
        tokens = tokens.or(chunk["usage"]["completion_tokens"].as_u64());
    }
    writeln!(io::stdout())?;
    let (tokens, seconds) =
        (tokens.context("the reply was cut off")?, started.elapsed().as_secs_f64());
    if io::stderr().is_terminal() {
        writeln!(io::stderr(), "{dim}{tokens} tokens in {seconds:.1} s{plain}")?;
    }
    Ok(json!({"role": "assistant", "content": content}))
}
