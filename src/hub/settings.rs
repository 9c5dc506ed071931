//! The `HF_*` variables, with the meanings and defaults that `huggingface_hub` gives them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer timeouts mean "never", and could overflow a deadline.
const LONGEST_TIMEOUT_SECONDS: f64 = 86_400.0;

/// Not `Debug`, so that the token cannot reach a log.
pub struct Settings {
    /// The hub's URL, without a trailing slash.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub show_bar: bool,
    /// The longest silence while asking about a model or a file.
    pub metadata_timeout: Duration,
    /// The longest silence during a download.
    pub download_timeout: Duration,
    /// Waits before a retry.
    pub sleep: Box<dyn Fn(Duration) + Send + Sync>,
}

impl Settings {
    pub fn read(environment: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let var = |name: &str| {
            environment(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let flag = |name| {
            var(name)
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let user_home = var("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let path = |name| {
            var(name).map(|value| match (value.strip_prefix("~/"), &user_home) {
                (Some(rest), Some(home)) => home.join(rest),
                _ => value.into(),
            })
        };
        let timeout =
            |name| var(name).map_or(Ok(DEFAULT_TIMEOUT), |value| parse_timeout(name, &value));

        let user_cache =
            path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")));
        let token = var("HF_TOKEN")
            .or_else(|| var("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| Some(std::fs::read_to_string(token_file?).ok()?.trim().to_owned()))
            .filter(|token| !token.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the hub token (HF_TOKEN or the token file) holds a space or a character that is not ASCII"
        );
        let endpoint = var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        ensure!(
            endpoint.starts_with("http://") || endpoint.starts_with("https://"),
            "HF_ENDPOINT must begin with https:// or http://"
        );
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .or_else(|| Some(home?.join("hub")))
                .context("there is no home folder to keep models in; set HF_HOME")?,
            token,
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            show_bar: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            sleep: Box::new(std::thread::sleep),
        })
    }
}

fn parse_timeout(name: &str, value: &str) -> Result<Duration> {
    let seconds = value.parse::<f64>().ok().filter(|&seconds| seconds > 0.0);
    let seconds = seconds
        .with_context(|| format!("{name} must be a positive number of seconds, not {value:?}"))?;
    Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT_SECONDS)))
}
