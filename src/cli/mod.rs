//! Flags and subcommands.

mod scheduling;

/// Runs the `weir` command line.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::SUCCESS
}
