//! One run of a worker's process.

use std::{
    io::Write,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader},
    process::{self, ChildStderr, ChildStdin, Command},
    sync::oneshot,
    task::JoinHandle,
    time::timeout,
};

use crate::{
    config::WorkerConfig,
    progress,
    server::parent::{PROGRESS_LINE, WORKER_COMMAND},
    transport::Address,
};

/// How to start a worker.
pub struct SpawnArgs {
    pub name: &'static str,
    pub program: PathBuf,
    /// Gives the config for each start.
    pub config: Box<dyn Fn() -> anyhow::Result<WorkerConfig>>,
}

/// Killed when this is dropped.
pub struct Child {
    name: &'static str,
    process: process::Child,
    /// The worker exits when this closes, so it cannot outlive a supervisor that is killed.
    input: ChildStdin,
    /// The worker's config, as the line that it waits for.
    config_line: String,
    /// Gives the error that the worker ended with, if it wrote one.
    log: JoinHandle<Option<String>>,
}

impl Child {
    pub fn spawn(spawn_args: &SpawnArgs) -> anyhow::Result<Self> {
        let config_line =
            format!("{}\n", crate::config::written::without_defaults(&(spawn_args.config)()?));
        let mut command = Command::new(&spawn_args.program);
        command.args([WORKER_COMMAND, spawn_args.name]);
        // Only the supervisor speaks to systemd.
        command.env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // A terminal's Ctrl-C must reach only the supervisor, which drains the router first.
        #[cfg(unix)]
        command.process_group(0);
        let spawned = command.kill_on_drop(true).spawn();
        let mut process = spawned.with_context(|| spawn_args.program.display().to_string())?;
        tracing::info!(pid = process.id(), "started the {} worker", spawn_args.name);
        let log =
            tokio::spawn(copy_log(process.stderr.take().expect("it is piped"), spawn_args.name));
        let input = process.stdin.take().expect("it is piped");
        Ok(Self { name: spawn_args.name, process, input, config_line, log })
    }

    /// Hands the worker its config, and waits until it says where it serves. Call it once.
    pub async fn ready(&mut self) -> anyhow::Result<Address> {
        let (found, address) = oneshot::channel();
        let (output, name) = (self.process.stdout.take().expect("it is piped"), self.name);
        tokio::spawn(follow_output(output, found, move |line| log_line(name, line)));
        // If this fails, the worker has ended, and its log says why.
        _ = self.input.write_all(self.config_line.as_bytes()).await;
        if let Ok(address) = address.await {
            return Ok(address);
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

    /// Asks the worker to drain and exit, and kills it if that takes longer than `time_limit`.
    pub async fn stop(mut self, time_limit: Duration) {
        #[cfg(unix)]
        if let Some(pid) = self.process.id() {
            // SAFETY: `kill` touches no memory. The child has not been waited for, so the id is its.
            unsafe { libc::kill(pid as i32, libc::SIGTERM) };
            _ = timeout(time_limit, self.exit()).await;
        }
        _ = self.process.kill().await;
    }
}

/// Reads a worker's standard output to its end: its progress, its address, and for `log` whatever
/// else is printed there, which is where NCCL logs.
async fn follow_output(
    output: impl AsyncRead + Unpin,
    found: oneshot::Sender<Address>,
    mut log: impl FnMut(&str),
) {
    let (mut lines, mut found) = (BufReader::new(output).split(b'\n'), Some(found));
    while let Ok(Some(line)) = lines.next_segment().await {
        match String::from_utf8_lossy(&line).trim_end() {
            "" => {}
            PROGRESS_LINE => progress::advance(),
            line => {
                let address = line.starts_with("http://").then(|| line.parse().ok()).flatten();
                match address.and_then(|address| Some((address, found.take()?))) {
                    Some((address, found)) => _ = found.send(address),
                    None => log(line),
                }
            }
        }
    }
}

/// Copies a worker's log to ours.
async fn copy_log(log: ChildStderr, name: &'static str) -> Option<String> {
    let (mut lines, mut error) = (BufReader::new(log).split(b'\n'), None);
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        error = line.strip_prefix("error: ").map(String::from).or(error);
        log_line(name, &line);
    }
    error
}

/// Puts the worker's name on a line of text, or into a JSON object.
fn log_line(name: &str, line: &str) {
    let line = match line.strip_prefix("{\"") {
        Some(fields) => format!("{{\"worker\":\"{name}\",\"{fields}\n"),
        None => format!("{name:<7} | {line}\n"),
    };
    _ = std::io::stderr().write_all(line.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_librarys_lines_are_logged_before_and_after_the_address_even_if_they_are_not_utf8() {
        let output =
            b"NCCL INFO \xff\nunfinished\nweir: starting\n\nhttp://127.0.0.1:7\nNCCL WARN late";
        let ((found, address), mut log) = (oneshot::channel(), Vec::new());
        follow_output(&output[..], found, |line| log.push(line.to_owned())).await;
        assert_eq!(address.await.unwrap().to_string(), "127.0.0.1:7");
        assert_eq!(log, ["NCCL INFO \u{FFFD}", "unfinished", "NCCL WARN late"]);
    }
}
