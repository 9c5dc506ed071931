//! Flags and subcommands.

mod backends;
mod bench;
mod chat;
mod device;
mod doctor;
mod endpoint;
mod logging;
mod numa;
mod plan;
mod recording;
mod router;
mod scheduling;
mod selftest;
mod serve;
mod settings;
mod sglang;
mod speculation;
mod up;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::settings::Settings;

/// An inference server for DeepSeek-V4.
#[derive(Parser)]
#[command(name = "weir", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model with a router, a prefill worker and a decode worker, supervised
    #[command(after_help = up::EXAMPLES)]
    Up(Box<serve::ServeFlags>),
    /// Serve a model over HTTP, with SGLang's flags
    #[command(after_help = serve::EXAMPLES)]
    Serve(Box<serve::ServeFlags>),
    /// Serve the API over running workers, with the SGLang router's flags
    #[command(after_help = router::EXAMPLES)]
    Router(Box<router::RouterFlags>),
    /// Say whether a server is stuck, what has happened to it, why, and what to change
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::DoctorFlags),
    /// Chat with a running server in the terminal
    Chat(chat::ChatFlags),
    /// Work out a model's memory, capacity and speed limits from its config alone
    Plan(plan::PlanFlags),
    /// Check every kernel against the CPU reference, and the links between this machine's cards
    Selftest(selftest::SelftestFlags),
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Bench),
}

/// Runs the `weir` command line.
pub fn main() -> ExitCode {
    let result = run();
    recording::stop(&result);
    match result {
        Ok(code) => code,
        Err(error) => match error.downcast::<clap::Error>() {
            Ok(usage) => usage.exit(),
            Err(error) => {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            }
        },
    }
}

fn run() -> anyhow::Result<ExitCode> {
    let command = Cli::command()
        .mut_subcommand("up", sglang::accept_flags)
        .mut_subcommand("serve", sglang::accept_flags)
        .mut_subcommand("router", sglang::accept_router_flags);
    let (matches, settings) = Settings::parse(command, std::env::args_os().collect())?;
    let command = Cli::from_arg_matches(&matches)?.command;
    match &command {
        Command::Up(flags) | Command::Serve(flags) => flags.log.start(),
        Command::Router(flags) => flags.log.start(),
        _ => logging::LogFlags::default().start(),
    }
    let done = match command {
        Command::Doctor(flags) => return doctor::run(&flags),
        Command::Serve(flags) => serve::run(*flags, &settings),
        Command::Up(flags) => up::run(&flags, &settings),
        Command::Router(flags) => router::run(&flags, &settings),
        Command::Chat(flags) => chat::run(&flags),
        Command::Plan(flags) => plan::run(&flags),
        Command::Selftest(flags) => selftest::run(flags),
        Command::Bench(bench) => bench.run(),
    };
    done.map(|()| ExitCode::SUCCESS)
}
