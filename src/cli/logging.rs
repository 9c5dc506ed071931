//! Sends the log to standard error.

use std::io::IsTerminal;

use clap::{Args, ValueEnum};
use tracing_subscriber::EnvFilter;

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Log")]
pub struct LogFlags {
    /// The least severe lines to write; RUST_LOG, if set, chooses by module instead
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,

    /// Lines of text, or one JSON object a line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default)]
enum Level {
    Trace,
    Debug,
    #[default]
    Info,
    #[value(alias = "warning")]
    Warn,
    #[value(alias = "critical")]
    Error,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default)]
enum Format {
    #[default]
    Text,
    Json,
}

impl LogFlags {
    pub fn start(&self) {
        // Libraries are heard only when they fail: their other lines mean nothing to an operator.
        let filter = EnvFilter::try_from_default_env()
            .unwrap_or_else(|_| EnvFilter::new(format!("error,weir={:?}", self.log_level)));
        let log = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            // A closed log must not panic the thread that writes to it.
            .log_internal_errors(false)
            .with_target(false);
        match self.log_format {
            Format::Text => {
                let coloured =
                    std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
                log.with_ansi(coloured).init();
            }
            Format::Json => log.json().flatten_event(true).init(),
        }
    }
}
