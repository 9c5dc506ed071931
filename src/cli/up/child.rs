//! One run of a worker's process.

use std::{
    ffi::OsString,
    io::Write,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{self, ChildStderr, ChildStdin, Command},
    task::JoinHandle,
    time::timeout,
};

use crate::link::Address;

/// How to start a worker, the same each time.
pub struct Recipe {
    pub name: &'static str,
    pub program: PathBuf,
    pub args: Vec<OsString>,
    /// Given in the environment, where other users cannot see it.
    pub secret: Option<String>,
}

/// Killed when this is dropped.
pub struct Child {
    process: process::Child,
    /// The worker exits when this closes, so it cannot outlive a supervisor that is killed.
    _lifeline: Option<ChildStdin>,
    /// Gives the error that the worker ended with, if it wrote one.
    log: JoinHandle<Option<String>>,
}

impl Child {
    pub fn spawn(recipe: &Recipe) -> anyhow::Result<Self> {
        let mut command = Command::new(&recipe.program);
        command.args(&recipe.args).envs(recipe.secret.iter().map(|s| ("WEIR_PEER_SECRET", s)));
        // Only the supervisor speaks to systemd.
        command.env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // A terminal's Ctrl-C must reach only the supervisor, which drains the router first.
        #[cfg(unix)]
        command.process_group(0);
        let spawned = command.kill_on_drop(true).spawn();
        let mut process = spawned.with_context(|| recipe.program.display().to_string())?;
        tracing::info!(pid = process.id(), "started the {} worker", recipe.name);
        let log = tokio::spawn(copy_log(process.stderr.take().expect("it is piped"), recipe.name));
        Ok(Self { _lifeline: process.stdin.take(), process, log })
    }

    /// Waits until the worker says where it serves. Call it once.
    pub async fn ready(&mut self) -> anyhow::Result<Address> {
        let mut lines = BufReader::new(self.process.stdout.take().expect("it is piped")).lines();
        // Drivers and libraries may print there too, now or later.
        while let Ok(Some(line)) = lines.next_line().await {
            if let Some(Ok(address)) = line.starts_with("http://").then(|| line.parse()) {
                let mut rest = lines.into_inner();
                tokio::spawn(
                    async move { tokio::io::copy(&mut rest, &mut tokio::io::sink()).await },
                );
                return Ok(address);
            }
        }
        let status = self.exit().await?;
        match timeout(Duration::from_secs(1), &mut self.log).await {
            Ok(Ok(Some(error))) => bail!(error),
            _ => bail!("it ended with {status}"),
        }
    }

    pub async fn exit(&mut self) -> std::io::Result<ExitStatus> {
        self.process.wait().await
    }

    /// Asks the worker to drain and exit, and kills it if that takes longer than `patience`.
    pub async fn stop(mut self, patience: Duration) {
        #[cfg(unix)]
        if let Some(pid) = self.process.id() {
            // SAFETY: `kill` touches no memory. The child has not been waited for, so the id is its.
            unsafe { libc::kill(pid as i32, libc::SIGTERM) };
            _ = timeout(patience, self.exit()).await;
        }
        _ = self.process.kill().await;
    }
}

/// Copies a worker's log to ours, with its name on each line of text and in each JSON object.
async fn copy_log(log: ChildStderr, name: &'static str) -> Option<String> {
    let (mut lines, mut error) = (BufReader::new(log).split(b'\n'), None);
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        error = line.strip_prefix("error: ").map(String::from).or(error);
        let line = match line.strip_prefix("{\"") {
            Some(fields) => format!("{{\"worker\":\"{name}\",\"{fields}\n"),
            None => format!("{name:<7} | {line}\n"),
        };
        _ = std::io::stderr().write_all(line.as_bytes());
    }
    error
}
