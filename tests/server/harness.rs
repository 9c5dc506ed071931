//! Runs the binary, and talks to it when it serves on a free loopback port.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde_json::Value;
use ureq::Agent;

/// Only a broken server takes this long: kernels are slow to compile and to simulate.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Flags for a server that starts quickly.
pub const SMALL: [&str; 5] = [
    "--port=0",
    "--backend=cpu",
    "--max-total-tokens=1024",
    "--max-running-requests=2",
    "--chunked-prefill-size=128",
];

pub fn tiny_v4() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/tiny-v4")
}

/// The binary, without the settings that the developer's environment may hold.
pub fn weir() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let is_setting =
            ["WEIR_", "SGLANG_", "HF_", "RUST_LOG"].iter().any(|p| upper.starts_with(p));
        if is_setting || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    // A tuning that ptxsim timed would choose the kernels of every later test.
    command.env("WEIR_DISABLE_AUTOTUNE", "true");
    command.env("XDG_STATE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// Whether it succeeded, and its standard output and error.
pub fn run(command: &mut Command) -> (bool, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.success(), text(output.stdout), text(output.stderr))
}

#[track_caller]
pub fn assert_fails_in_one_line(command: &mut Command, cause: &str) {
    // After an earlier server's records for the same port, it would also log what has changed.
    let state = tempfile::tempdir().unwrap();
    let (succeeded, _, error) = run(command.env("XDG_STATE_HOME", state.path()));
    assert!(!succeeded && error.lines().count() == 1 && error.contains(cause), "{error}");
}

/// A running server, which is killed when this is dropped.
pub struct Server {
    /// Such as `http://127.0.0.1:43210`.
    pub url: String,
    child: Child,
    log: Arc<Mutex<String>>,
    log_reader: Option<JoinHandle<()>>,
    agent: Agent,
}

impl Server {
    /// Serves the tiny V4 checkpoint on the CPU. `flags` come last, so they can override either.
    pub fn start(flags: &[&str]) -> Self {
        let mut command = weir();
        command.args(["serve", "--port", "0", "--backend", "cpu", "--model-path"]).arg(tiny_v4());
        Self::spawn(command.args(flags)).ready()
    }

    /// Starts any command, and keeps its log.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let (lines, shared) = (BufReader::new(child.stderr.take().unwrap()).lines(), log.clone());
        let log_reader = Some(thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| *shared.lock().unwrap() += &(line + "\n"));
        }));
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(TIMEOUT)).build().into();
        Self { url: String::new(), child, log, log_reader, agent }
    }

    pub fn ready(mut self) -> Self {
        self.url = self.logs("ready at ");
        self
    }

    /// Waits for `words` in the log, and returns the rest of their line or JSON string.
    pub fn logs(&self, words: &str) -> String {
        eventually(&format!("it logs {words:?}"), || {
            let ended = self.log_reader.as_ref().is_none_or(JoinHandle::is_finished);
            let log = self.log();
            let rest = log.split_once(words).and_then(|(_, rest)| rest.split(['\n', '"']).next());
            assert!(rest.is_some() || !ended, "it ended without logging {words:?}");
            rest.map(String::from)
        })
    }

    /// The status and the body. A body that is not JSON comes as a JSON string.
    pub fn get(&self, path: &str) -> (u16, Value) {
        read(self.agent.get(format!("{}{path}", self.url)).call().unwrap())
    }

    /// As [`Server::get`].
    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        read(self.send(path, body))
    }

    /// The body of a reply that must succeed.
    pub fn ok(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.post(path, body);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// The data of a stream's events, as they arrive. Dropping the iterator disconnects.
    pub fn stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let response = self.send(path, &body);
        assert_eq!(response.status(), 200);
        BufReader::new(response.into_body().into_reader()).lines().filter_map(|line| {
            let line = line.unwrap();
            let data = line.strip_prefix("data: ").filter(|data| *data != "[DONE]")?;
            Some(serde_json::from_str(data).unwrap())
        })
    }

    /// What the server has logged so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Sends a signal, such as `libc::SIGTERM`.
    #[cfg(unix)]
    pub fn signal(&self, signal: i32) {
        // SAFETY: `kill` touches no memory. Tests signal a child only before they wait for it.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    /// Waits for the server to exit. The log is then complete.
    pub fn wait(&mut self) -> ExitStatus {
        let status = eventually("the server exits", || self.child.try_wait().unwrap());
        self.log_reader.take().map(JoinHandle::join);
        status
    }

    fn send(&self, path: &str, body: &Value) -> ureq::http::Response<ureq::Body> {
        self.agent.post(format!("{}{path}", self.url)).send(body.to_string()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

/// Polls until `probe` gives something.
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

fn read(response: ureq::http::Response<ureq::Body>) -> (u16, Value) {
    let status = response.status().as_u16();
    let text = std::io::read_to_string(response.into_body().into_reader()).unwrap();
    (status, serde_json::from_str(&text).unwrap_or(Value::String(text)))
}
