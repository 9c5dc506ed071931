//! Sends the log to standard error.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

use crate::config::{LogConfig, LogFormat};

pub fn start(config: &LogConfig) {
    // Libraries are heard only when they fail: their other lines mean nothing to an operator.
    // A certificate that fails is reported by the command itself.
    let usual = format!("error,rustls_platform_verifier=off,weir={}", config.log_level.name());
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(usual));
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        // A closed log must not panic the thread that writes to it.
        .log_internal_errors(false)
        .with_target(false);
    match config.log_format {
        LogFormat::Text => {
            let coloured =
                std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            log.with_ansi(coloured).init();
        }
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}
