//! The commands that serve: `weir up`, `weir serve` and `weir router`.

use anyhow::ensure;

use super::{
    logging, sglang,
    sources::{ServerFlags, Sourced},
};
use crate::{
    config::{RouterConfig, Section, WorkerConfig},
    server, supervisor,
    worker::Start,
};

pub type ServeFlags = ServerFlags<WorkerConfig>;

pub const UP_EXAMPLES: &str = "\
Every flag can also be set as a variable (WEIR_MODEL_PATH) or in the file of --config. The two sizes of \
the cache are for both workers together, and other flags for each. SIGHUP replaces the workers one at a \
time.

Examples:
  weir up --model-path HuggingFaceTB/SmolLM2-135M-Instruct
  weir up --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --enable-hierarchical-cache --hicache-size 300GB";

pub const SERVE_EXAMPLES: &str = "\
Every flag can also be set as a variable (WEIR_MODEL_PATH) or in the file of --config. Sizes and times \
take a unit too, as in 300GB or 5m. SGLang's common flags are ignored with a line or refused by name, \
and any other is an error.

Examples:
  weir serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct
  weir serve --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --context-length 524288 --speculative-algorithm EAGLE
  # Write a file for --config.
  weir serve --model-path /models/DeepSeek-V4-Flash --dry-run > weir.toml";

pub const ROUTER_EXAMPLES: &str = "\
The router takes the tokenizer and the model's settings from its workers. Every flag can also be set \
as a variable (WEIR_PORT) or in the file of --config. The SGLang router's other flags are accepted.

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
    let sourced = load_worker(flags, "serve")?;
    logging::start(&sourced.config.log);
    sglang::log_ignored(&sourced.foreign);
    if sourced.is_dry_run {
        sourced.print()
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
        let sourced = load_worker(&flags, "up")?;
        ensure!(
            sourced.config.disaggregation.disaggregation_mode.is_none(),
            "`weir up` starts both roles, so it takes no --disaggregation-mode"
        );
        Ok(sourced)
    };
    let sourced = load()?;
    logging::start(&sourced.config.log);
    sglang::log_ignored(&sourced.foreign);
    if sourced.is_dry_run {
        return sourced.print();
    }
    supervisor::run(&sourced.config, sourced.public_values(), move || Ok(load()?.config))
}

pub fn router(flags: &ServerFlags<RouterConfig>) -> anyhow::Result<()> {
    let sourced = flags.load("router", sglang::router_flags())?;
    logging::start(&sourced.config.log);
    sglang::log_ignored_by_router(&sourced.foreign);
    sourced.config.check()?;
    if sourced.is_dry_run {
        sourced.print()
    } else {
        server::router::run(&sourced.config, sourced.public_values())
    }
}

fn load_worker(flags: &ServeFlags, command: &str) -> anyhow::Result<Sourced<WorkerConfig>> {
    let sourced = flags.load(command, sglang::worker_flags())?;
    sglang::refuse_unsupported(&sourced.foreign)?;
    sourced.config.check()?;
    Ok(sourced)
}
