//! The flags for the model's text and for the HTTP API. They apply to anything that serves the API.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use clap::{Args, ValueEnum, builder::PossibleValuesParser};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::description::Sources;
use crate::{
    api::{self, Guards, Key, Thinking},
    cli::{
        settings::Settings,
        values::{bytes, json_object, seconds, seconds_or_zero},
    },
    hub::{self, Needs},
    text::{ModelText, SamplingDefaults},
};

#[derive(Args, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A checkpoint's folder, or its name on the Hugging Face hub
    #[arg(long, alias = "model", value_name = "PATH")]
    pub model_path: String,

    /// The branch, tag or commit to take from the hub
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,

    /// Where the tokenizer is [default: with the model]
    #[arg(long, value_name = "PATH")]
    tokenizer_path: Option<String>,

    /// The model's name in replies [default: --model-path]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,

    /// A Jinja file to use instead of the checkpoint's chat format
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Defaults for a request's chat_template_kwargs, such as {"thinking": true}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    default_chat_template_kwargs: Option<Map<String, Value>>,

    /// Think before answering, unless a request says otherwise
    #[arg(long)]
    default_thinking: bool,

    /// How hard to think, unless a request says otherwise
    #[arg(long, value_name = "EFFORT", value_parser = efforts())]
    default_reasoning_effort: Option<String>,

    /// Where temperature and the like come from when a request has none: generation_config.json,
    /// or OpenAI's defaults
    #[arg(long, value_name = "SOURCE", default_value = "model")]
    sampling_defaults: DefaultsFrom,

    /// Cut a prompt or an output budget that exceeds the context, instead of refusing it
    #[arg(long)]
    allow_auto_truncate: bool,

    /// Stream only what is new from /generate, instead of everything so far
    #[arg(long, alias = "stream-output")]
    incremental_streaming_output: bool,

    /// End an OpenAI stream with its usage, unless the request's stream_options say otherwise
    #[arg(long)]
    #[serde(default)]
    stream_response_default_include_usage: bool,

    /// A label that /model_info reports
    #[arg(long, value_name = "LABEL")]
    weight_version: Option<String>,
}

#[derive(ValueEnum, Clone, Copy, Serialize, Deserialize)]
enum DefaultsFrom {
    Model,
    Openai,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "HTTP")]
pub struct HttpFlags {
    /// The address to listen on
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    pub host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "PORT", default_value_t = 30000)]
    pub port: u16,

    /// Require this key of clients; WEIR_API_KEY keeps it off the command line
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,

    /// Require this key instead to flush the cache, abort requests, change workers and read records
    #[arg(long, value_name = "KEY")]
    admin_api_key: Option<String>,

    /// Origins whose web pages may call the API, or *
    #[arg(long, value_name = "ORIGIN", num_args = 1.., value_delimiter = ',')]
    cors_allowed_origins: Vec<String>,

    /// The largest request body, such as 64MiB
    #[arg(long, value_name = "BYTES", default_value_t = Guards::default().max_body_bytes as u32)]
    #[arg(value_parser = bytes)]
    max_payload_size: u32,

    /// The most open connections; the excess gets 503
    #[arg(long, value_name = "N", default_value_t = Guards::default().max_connections as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,

    /// Close a connection that has not sent a request's headers after this long
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    header_timeout: Duration,

    /// Refuse a request whose body has not arrived after this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    body_timeout: Duration,

    /// Close a connection whose client has taken none of its response for this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    write_timeout: Duration,

    /// Send a keep-alive when a stream has been silent for this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    sse_keep_alive_interval: Duration,

    /// The status of a refusal for overload [default: 503, or 429 for a request from SGLang's router
    /// in its prefill/decode mode]
    #[arg(long, value_name = "STATUS", value_parser = ["503", "429"])]
    overload_status: Option<String>,

    /// On SIGTERM or Ctrl-C, give running requests this long to finish
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds_or_zero)]
    pub shutdown_grace_period_secs: Duration,
}

fn efforts() -> PossibleValuesParser {
    let efforts = Thinking::EFFORTS.iter().filter(|(_, effort)| effort.is_some());
    PossibleValuesParser::new(efforts.map(|(word, _)| *word))
}

impl ModelFlags {
    pub fn served_name(&self) -> &str {
        self.served_model_name.as_ref().unwrap_or(&self.model_path)
    }

    /// Finds or downloads the checkpoint. Blocks.
    pub fn find(&self, needs: Needs) -> anyhow::Result<Sources> {
        let dir = hub::resolve(&self.model_path, self.revision.as_deref(), needs)?;
        let tokenizer_dir = match self.tokenizer_path.as_deref() {
            None => dir.clone(),
            Some(path) if path == self.model_path => dir.clone(),
            Some(path) if Path::new(path).is_file() => Path::new(path).with_file_name(""),
            Some(path) => hub::resolve(path, None, Needs::Tokenizer)?,
        };
        Ok(Sources { model_dir: dir, tokenizer_dir, template: self.chat_template.clone() })
    }

    pub fn api_settings(
        &self,
        text: &ModelText,
        http: &HttpFlags,
        all: &Settings,
    ) -> api::Settings {
        let variables = self.default_chat_template_kwargs.clone().unwrap_or_default();
        let switch =
            ["thinking", "enable_thinking"].iter().find_map(|n| variables.get(*n)?.as_bool());
        let effort = variables.get("reasoning_effort").and_then(Value::as_str);
        let effort = effort.or(self.default_reasoning_effort.as_deref()).unwrap_or_default();
        let effort = Thinking::EFFORTS.iter().find(|(word, _)| word.eq_ignore_ascii_case(effort));
        api::Settings {
            sampling: match self.sampling_defaults {
                DefaultsFrom::Model => text.sampling,
                DefaultsFrom::Openai => SamplingDefaults::default(),
            },
            thinking: Thinking {
                enabled: switch.or(self.default_thinking.then_some(true)),
                effort: effort.and_then(|(_, effort)| *effort).unwrap_or_default(),
            },
            template_variables: variables,
            auto_truncate: self.allow_auto_truncate,
            incremental_output: self.incremental_streaming_output,
            streams_usage: self.stream_response_default_include_usage,
            keep_alive: http.sse_keep_alive_interval,
            flags: all.public(),
            throttles: http.overload_status.as_ref().map(|status| status == "429"),
            ..api::Settings::new(self.served_name())
        }
    }
}

impl HttpFlags {
    /// Says that the server is stopping, and returns how long requests have.
    pub fn begin_grace(&self) -> Duration {
        let grace = self.shutdown_grace_period_secs;
        let seconds = grace.as_secs_f64();
        tracing::info!("stopping: requests have {seconds} s to finish, or until a second signal");
        super::systemd::stopping();
        grace
    }

    pub fn guards(&self) -> anyhow::Result<Guards> {
        let key = |flag: &str, secret: &Option<String>| {
            // A secret that is read from a file usually ends with a newline, which no header can.
            let secret = secret.as_deref().map(str::trim);
            ensure!(secret != Some(""), "--{flag} is empty");
            Ok(secret.map(Key::new))
        };
        Ok(Guards {
            api_key: key("api-key", &self.api_key)?,
            admin_key: key("admin-api-key", &self.admin_api_key)?,
            cors_origins: self.cors_allowed_origins.clone(),
            max_body_bytes: self.max_payload_size as usize,
            max_connections: self.max_connections as usize,
            header_timeout: self.header_timeout,
            body_timeout: self.body_timeout,
            write_timeout: self.write_timeout,
        })
    }
}
