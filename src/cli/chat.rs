//! `weir chat`: a terminal client for a running server.

use std::{
    io::{self, IsTerminal, Write},
    time::Instant,
};

use anyhow::Context;
use clap::Args;
use serde_json::{Value, json};

use super::endpoint::{Endpoint, EndpointFlags, printable};

const DIM: &str = "\x1b[2m";
const PLAIN: &str = "\x1b[0m";

#[derive(Args)]
#[command(after_help = "Each line is a message. /clear starts afresh; /exit or Ctrl-D leaves.")]
pub struct ChatFlags {
    #[command(flatten)]
    endpoint: EndpointFlags,

    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,

    /// 0 is greedy [default: the server's]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,

    /// The longest reply [default: the rest of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,

    /// Ask the model to think before it answers
    #[arg(long)]
    thinking: bool,
}

pub fn run(flags: &ChatFlags) -> anyhow::Result<()> {
    let endpoint = Endpoint::new(&flags.endpoint, None);
    let interactive = io::stdin().is_terminal();
    let model = endpoint.model()?;
    if interactive {
        eprintln!(
            "{} at {}. /clear starts afresh; Ctrl-D leaves.",
            printable(&model),
            endpoint.base
        );
    }
    let system = flags.system.iter().map(|text| json!({"role": "system", "content": text}));
    let mut messages: Vec<_> = system.collect();
    let fixed_messages = messages.len();
    let mut lines = io::stdin().lines();
    loop {
        if interactive {
            eprint!("> ");
        }
        let Some(line) = lines.next().transpose()? else { return Ok(()) };
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/clear" => messages.truncate(fixed_messages),
            _ => {
                messages.push(json!({"role": "user", "content": line}));
                match answer(&endpoint, flags, &model, &messages) {
                    Ok(answer) => messages.push(answer),
                    Err(error) if interactive => {
                        eprintln!("error: {error:#}");
                        messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// Prints the answer as it comes, and returns it as a message.
fn answer(
    endpoint: &Endpoint,
    flags: &ChatFlags,
    model: &str,
    messages: &[Value],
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
        let chunk = chunk?;
        let delta = &chunk["choices"][0]["delta"];
        if let Some(text) = delta["reasoning_content"].as_str() {
            eprint!("{dim}{}{plain}", printable(text));
            reasoning = true;
        }
        if let Some(text) = delta["content"].as_str() {
            if std::mem::take(&mut reasoning) {
                eprintln!();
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
        eprintln!("{dim}{tokens} tokens in {seconds:.1} s{plain}");
    }
    Ok(json!({"role": "assistant", "content": content}))
}
