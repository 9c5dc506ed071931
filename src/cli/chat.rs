//! `weir chat`: a terminal client for a running server.

use std::{
    io::{self, BufRead, BufReader, IsTerminal, Write},
    time::Instant,
};

use anyhow::{Context, bail};
use clap::Args;
use serde_json::{Value, json};
use ureq::{
    Agent,
    tls::{RootCerts, TlsConfig},
};

const DIM: &str = "\x1b[2m";
const PLAIN: &str = "\x1b[0m";

#[derive(Args)]
#[command(after_help = "Each line is a message. /clear starts afresh; /exit or Ctrl-D leaves.")]
pub struct ChatFlags {
    /// The server
    #[arg(default_value = "http://127.0.0.1:30000", env = "WEIR_URL")]
    url: String,

    /// The server's key, if it has one
    #[arg(long, value_name = "KEY", env = "WEIR_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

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
    let client = Client::new(flags);
    let interactive = io::stdin().is_terminal();
    let model = client.model()?;
    if interactive {
        eprintln!("{} at {}. /clear starts afresh; Ctrl-D leaves.", printable(&model), client.base);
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
                match client.answer(&model, &messages) {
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

struct Client<'a> {
    flags: &'a ChatFlags,
    agent: Agent,
    base: String,
}

impl<'a> Client<'a> {
    fn new(flags: &'a ChatFlags) -> Self {
        let base = flags.url.trim_end_matches('/').trim_end_matches("/v1");
        let scheme = if base.contains("://") { "" } else { "http://" };
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        // The server is the user's own, usually on loopback, where a proxy cannot reach it.
        let config =
            Agent::config_builder().http_status_as_error(false).proxy(None).tls_config(tls);
        Self { flags, agent: config.build().into(), base: format!("{scheme}{base}") }
    }

    fn model(&self) -> anyhow::Result<String> {
        let models: Value = serde_json::from_reader(self.call("/v1/models", None)?)?;
        Ok(models["data"][0]["id"].as_str().context("the server lists no model")?.into())
    }

    /// Prints the answer as it comes, and returns it as a message.
    fn answer(&self, model: &str, messages: &[Value]) -> anyhow::Result<Value> {
        let request = json!({
            "model": model,
            "messages": messages,
            "temperature": self.flags.temperature,
            "max_tokens": self.flags.max_tokens,
            "thinking": self.flags.thinking.then_some(true),
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let (started, mut content, mut tokens) = (Instant::now(), String::new(), None);
        let (dim, plain) = if io::stderr().is_terminal() { (DIM, PLAIN) } else { ("", "") };
        let mut reasoning = false;
        for line in self.call("/v1/chat/completions", Some(&request))?.lines() {
            let line = line.context("the reply was cut off")?;
            let Some(data) = line.strip_prefix("data: ").filter(|data| *data != "[DONE]") else {
                continue;
            };
            let chunk: Value = serde_json::from_str(data)?;
            if let Some(message) = chunk["error"]["message"].as_str() {
                bail!("{}", printable(message));
            }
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

    fn call(&self, path: &str, body: Option<&Value>) -> anyhow::Result<impl BufRead + use<>> {
        let url = format!("{}{path}", self.base);
        let key = format!("Bearer {}", self.flags.api_key.as_deref().unwrap_or_default());
        let response = match body {
            None => self.agent.get(&url).header("authorization", key).call(),
            Some(body) => {
                let request = self.agent.post(&url).header("authorization", key);
                request.content_type("application/json").send(body.to_string())
            }
        };
        let response = response
            .with_context(|| format!("cannot reach {} (is `weir serve` running?)", self.base))?;
        let status = response.status();
        let body = BufReader::new(response.into_body().into_reader());
        if !status.is_success() {
            let error: Value = serde_json::from_reader(body).unwrap_or_default();
            bail!("{status}: {}", printable(error["error"]["message"].as_str().unwrap_or(&url)));
        }
        Ok(body)
    }
}

/// A model's output must not be able to drive the terminal.
fn printable(text: &str) -> String {
    text.chars().filter(|&c| !c.is_control() || c == '\n' || c == '\t').collect()
}
