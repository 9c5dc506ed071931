//! A child process's side of its parent's pipes. A supervised worker reads its config from standard
//! input, and reports its progress and then its address on standard output.

use std::{
    io::{self, Write},
    net::SocketAddr,
};

use anyhow::Context;

use crate::config::WorkerConfig;

/// The hidden command of this program that runs a supervised worker.
pub const WORKER_COMMAND: &str = "supervised-worker";

/// The line by which a worker tells its supervisor that its start-up advances.
pub const PROGRESS_LINE: &str = "weir: starting";

/// The config is one line of JSON. Unlike arguments, a pipe hides its secrets from other users.
pub fn read_config() -> anyhow::Result<WorkerConfig> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    serde_json::from_str(&line).context("cannot use the supervisor's config")
}

/// Each report begins a new line, since a library may have left one unfinished.
pub fn report_progress() -> io::Result<()> {
    io::stdout().write_all(format!("\n{PROGRESS_LINE}\n").as_bytes())
}

/// Tells the supervisor where this worker serves.
pub fn report_address(address: SocketAddr) -> io::Result<()> {
    io::stdout().write_all(format!("\nhttp://{address}\n").as_bytes())
}

/// Ends the process when the parent's end of standard input closes, however it has died.
pub fn exit_with_parent() {
    std::thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        // SAFETY: it takes no pointer. Unlike `exit`, it runs no driver's handler, which would wait
        // for a GPU that hangs.
        unsafe { libc::_exit(1) }
    });
}
