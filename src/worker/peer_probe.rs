//! Finds out whether a worker's GPUs can write to each other, and sets NCCL up accordingly.
//!
//! By default NCCL goes through host memory between GPUs that share no PCIe switch, and it hangs
//! where peer writes are lost. It takes both settings only from the environment, which can be
//! changed only while a process has one thread. The driver starts threads, so a child does the probe.

use std::{
    env, fs,
    io::{self, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    backend::cuda::{self, P2P_VARIABLES, PeerAccess},
    config::MemoryConfig,
};

/// The driver can take half a minute to start on a host with eight GPUs. The probe takes seconds.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A process that hangs in the driver may not die at once.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The hidden command of this program that calls [`run`] with its one or two arguments.
pub const COMMAND: &str = "probe-peers";

/// The child: it prints its result as a line of JSON. Without a `count`, it probes all GPUs from the
/// first on, as `weir selftest` takes them.
pub fn run(first_gpu: u32, count: Option<u32>) -> Result<()> {
    let all = || cuda::gpus().saturating_sub(first_gpu).min(MemoryConfig::MAX_RANKS);
    let access = serde_json::to_string(&cuda::probe_peers(first_gpu, count.unwrap_or_else(all)))?;
    // The driver may have left a line of its own unfinished.
    Ok(writeln!(io::stdout(), "\n{access}")?)
}

/// Sets NCCL's variables for these GPUs. Call it before any thread starts and before CUDA is used.
pub fn configure_nccl(first_gpu: u32, count: Option<u32>) {
    if count == Some(1) || !cfg!(target_os = "linux") || is_set_by_operator() {
        return;
    }
    let (name, value) = match probe_in_child(first_gpu, count) {
        Ok(PeerAccess::Works) => ("NCCL_P2P_LEVEL", "SYS"),
        Ok(PeerAccess::Broken(why)) => {
            tracing::warn!(
                "writes between the GPUs fail, so NCCL will go through host memory: {why}; see `weir selftest`"
            );
            ("NCCL_P2P_DISABLE", "1")
        }
        // Whatever stopped the probe is reported when the GPUs are opened.
        Ok(PeerAccess::Unavailable(why)) => return tracing::debug!("no peer access: {why}"),
        Err(error) => return tracing::warn!("cannot probe peer access: {error:#}"),
    };
    if !is_only_thread() {
        return tracing::warn!("cannot set a variable beside other threads: set {name}={value}");
    }
    // SAFETY: no other thread exists, and only this one could start another.
    unsafe { env::set_var(name, value) };
}

fn is_only_thread() -> bool {
    fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1)
}

/// The environment would override NCCL's configuration files, so they are read too.
fn is_set_by_operator() -> bool {
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let of_user = named.or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    let files = of_user.into_iter().chain(["/etc/nccl.conf".into()]);
    let texts: Vec<_> = files.filter_map(|path| fs::read(path).ok()).collect();
    let text = String::from_utf8_lossy(&texts.join(&b'\n')).into_owned();
    let in_files = |name| text.lines().any(|line| line.split('=').next() == Some(name));
    P2P_VARIABLES.into_iter().any(|name| env::var_os(name).is_some() || in_files(name))
}

fn probe_in_child(first_gpu: u32, count: Option<u32>) -> Result<PeerAccess> {
    // Unlike the program's path, this names the running program after an upgrade too.
    let mut command = Command::new("/proc/self/exe");
    command.arg(COMMAND).arg(first_gpu.to_string()).args(count.map(|count| count.to_string()));
    result_of(&mut command, TIMEOUT)
}

fn result_of(command: &mut Command, timeout: Duration) -> Result<PeerAccess> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    if !exits_within(&mut child, timeout)? {
        child.kill()?;
        exits_within(&mut child, KILL_TIMEOUT)?;
        return Ok(PeerAccess::Broken(format!("the probe did not finish in {timeout:?}")));
    }
    let output = child.wait_with_output()?;
    let mut lines = output.stdout.split(|&byte| byte == b'\n');
    let access = lines.find_map(|line| serde_json::from_slice(line).ok());
    access.with_context(|| format!("the probe ended with {}", output.status))
}

fn exits_within(child: &mut Child, timeout: Duration) -> io::Result<bool> {
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > timeout {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(true)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_probe_that_hangs_counts_as_broken_and_one_that_crashes_decides_nothing() {
        let result = |script, timeout| result_of(Command::new("sh").args(["-c", script]), timeout);
        let hung = result("read never", Duration::from_millis(10)).unwrap();
        assert_eq!(hung, PeerAccess::Broken("the probe did not finish in 10ms".into()));
        assert!(result("exit 3", TIMEOUT).unwrap_err().to_string().ends_with("exit status: 3"));
        assert_eq!(result("echo noise; echo '\"Works\"'", TIMEOUT).unwrap(), PeerAccess::Works);
    }
}
