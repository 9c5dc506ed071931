//! The commands that serve: `weir up`, `weir serve` and `weir router`.

use anyhow::anyhow;

use super::{
    logging,
    sglang::Role,
    sources::{ServerFlags, Sourced},
};
use crate::{
    api::Guards,
    config::{HttpConfig, LogConfig, LogLevel, RouterConfig, Section, WorkerConfig},
    server, supervisor,
    worker::Start,
};

pub type ServeFlags = ServerFlags<WorkerConfig>;

pub const UP_EXAMPLES: &str = "\
Every flag can also be set as a variable (WEIR_MODEL_PATH) or in the file of --config. The two sizes of \
the cache are for both workers together, and other flags for each. SIGHUP replaces the workers one at a \
time. With --api-keys-file it rereads that, and replaces them only if the program or a setting has changed.

Examples:
  weir up --model-path HuggingFaceTB/SmolLM2-135M-Instruct
  weir up --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --enable-hierarchical-cache --hicache-size 300GB";

pub const SERVE_EXAMPLES: &str = "\
Every flag can also be set as a variable (WEIR_MODEL_PATH) or in the file of --config. Sizes and times \
take a unit too, as in 300GB or 5m. SGLang's other flags are ignored with a line or refused by name, \
and --dry-run lists them all.

Examples:
  weir serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct
  weir serve --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --context-length 524288 --speculative-algorithm EAGLE
  # Write a file for --config.
  weir serve --model-path /models/DeepSeek-V4-Flash --dry-run > weir.toml";

pub const ROUTER_EXAMPLES: &str = "\
The router takes the tokenizer and the model's settings from its workers. Every flag can also be set \
as a variable (WEIR_PORT) or in the file of --config. The SGLang router's other flags are ignored with \
a line or refused by name.

Examples:
  weir router --prefill http://127.0.0.1:30001 --decode http://127.0.0.1:30002
  weir router --worker-urls http://10.0.0.1:30000 http://10.0.0.2:30000";

/// Says where the flags of `weir serve` mean something else in `weir up`.
pub fn adapt_help_to_up(command: clap::Command) -> clap::Command {
    command.mut_args(|arg| match arg.get_long() {
        Some("disaggregation-mode" | "disaggregation-bootstrap-port") => arg.hide(true),
        Some("tp-size") => arg.hide_default_value(true).help(
            "How many devices each worker has [default: for DeepSeek-V4 half of the NVIDIA GPUs, else 1]",
        ),
        Some("hicache-size") => arg.help(
            "The host cache's size for both workers in GB, such as 300 or 1.5TB; 0 uses --hicache-ratio",
        ),
        _ => arg,
    })
}

/// Runs one worker, or only prints its settings.
pub fn serve(flags: &ServeFlags, how: Start) -> anyhow::Result<()> {
    let sourced = load_worker(flags, "serve");
    report(&sourced, &sourced.config.log)?;
    if sourced.is_dry_run {
        dry_run(&sourced, &sourced.config.http)
    } else {
        server::worker::run(&sourced.config, sourced.public_values(), how)
    }
}

/// Runs a child of `weir up`.
pub fn supervised_worker() -> anyhow::Result<()> {
    let config = server::parent::read_config()?;
    logging::start(&config.log);
    config.check()?;
    server::worker::run(&config, config.public_values(), Start::Supervised)
}

pub fn up(flags: ServeFlags) -> anyhow::Result<()> {
    let load = move || {
        let mut sourced = load_worker(&flags, "up");
        if sourced.config.disaggregation.disaggregation_mode.is_some() {
            let why = anyhow!("`weir up` starts both roles, so it takes no --disaggregation-mode");
            sourced.add_checks(vec![Err(why)]);
        }
        sourced
    };
    let sourced = load();
    report(&sourced, &sourced.config.log)?;
    if sourced.is_dry_run {
        return dry_run(&sourced, &sourced.config.http);
    }
    supervisor::run(&sourced.config, sourced.public_values(), move || {
        let Sourced { config, findings, .. } = load();
        findings.check().map(|()| config)
    })
}

pub fn router(flags: &ServerFlags<RouterConfig>) -> anyhow::Result<()> {
    let mut sourced = flags.load("router", Role::Router);
    sourced.add_checks(sourced.config.checks());
    report(&sourced, &sourced.config.log)?;
    if sourced.is_dry_run {
        dry_run(&sourced, &sourced.config.http)
    } else {
        server::router::run(&sourced.config, sourced.public_values())
    }
}

/// It also tries the keys file and the certificate, so that they can be checked before a SIGHUP.
fn dry_run<C: Section>(sourced: &Sourced<C>, http: &HttpConfig) -> anyhow::Result<()> {
    Guards::new(http)?;
    sourced.print()
}

fn load_worker(flags: &ServeFlags, command: &str) -> Sourced<WorkerConfig> {
    let mut sourced = flags.load(command, Role::Worker);
    sourced.add_checks(sourced.config.checks());
    sourced
}

/// Starts the log with what is ignored, and fails with every problem. A dry run shows both,
/// whatever its --log-level.
fn report<C>(sourced: &Sourced<C>, log: &LogConfig) -> anyhow::Result<()> {
    let (verdict, mut log) = (sourced.findings.check(), log.clone());
    if sourced.is_dry_run {
        log.log_level = LogLevel::Info;
    }
    if sourced.is_dry_run || verdict.is_ok() {
        logging::start(&log);
        sourced.findings.log();
    }
    verdict
}
