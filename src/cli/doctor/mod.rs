//! `weir doctor`: asks a server for its diagnosis, or makes one from its records, and prints it.

mod text;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

use self::text::{write_report, write_timeline};
use super::endpoint::{EndpointFlags, USUAL_URL};
use crate::{
    doctor::{self, State, Timeline},
    loadgen::endpoint::printable,
    telemetry::{
        Window,
        journal::Folder,
        record::{self, Run},
    },
};

pub const EXAMPLES: &str = "\
The exit code is 0 if the server is healthy or has recovered, 3 if overloaded, 4 if degraded, 5 if stuck. \
Without a URL or a folder, it asks the usual port, and if nothing answers there reads the usual folder.

Examples:
  weir doctor http://router:30000 --since 12h
  weir doctor --state-dir /var/lib/weir --until 2026-01-31T04:00:00Z
  weir doctor --request chatcmpl-5c1e07a2b6f04d3e9a8b7c6d";

const TIMEOUT: Duration = Duration::from_secs(15);
/// For a sign of life from a server on this host, whose folder can be read instead.
const LOCAL_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Args)]
pub struct DoctorFlags {
    #[command(flatten)]
    endpoint: EndpointFlags,

    /// Read the records in this folder instead of asking a server. Repeat for each host's
    #[arg(long, value_name = "DIR")]
    state_dir: Vec<PathBuf>,

    /// Where the window starts: a span before now, such as 15m, or a UTC time [default: an hour
    /// before its end]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,

    /// Where it ends, which then counts as now
    #[arg(long, value_name = "TIME")]
    until: Option<String>,

    /// Show this request's timeline instead
    #[arg(long, value_name = "ID")]
    request: Option<String>,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub fn run(flags: &DoctorFlags) -> anyhow::Result<ExitCode> {
    let window = Window::parse(record::now(), flags.since.as_deref(), flags.until.as_deref());
    let window =
        Window { request: flags.request.clone(), ..window.map_err(|why| anyhow!("--{why}"))? };
    if let Some(id) = &flags.request {
        let path = format!("/observe/requests/{}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        let timeline = flags.obtain(&path, window, |runs, _| {
            Timeline::of(id, runs)
                .context("no request of this id is recorded; --since looks further back")
        })?;
        flags.print(&timeline, write_timeline)?;
        return Ok(ExitCode::SUCCESS);
    }
    let report = flags.obtain("/observe/doctor", window, |runs, window| {
        ensure!(!runs.is_empty(), "nothing was recorded in this window");
        Ok(doctor::examine(runs, window))
    })?;
    flags.print(&report, write_report)?;
    Ok(ExitCode::from(match report.state {
        State::Healthy | State::Recovered => 0,
        State::Overloaded => 3,
        State::Degraded => 4,
        State::Stuck => 5,
    }))
}

impl DoctorFlags {
    /// The server's answer at `path`, or what `examine` makes of the records on this host.
    fn obtain<T: DeserializeOwned>(
        &self,
        path: &str,
        window: Window,
        examine: impl Fn(Vec<Run>, &Window) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let from_files = |dirs: &[PathBuf]| {
            let (runs, window) = self.read(dirs, window)?;
            examine(runs, &window)
        };
        if !self.state_dir.is_empty() {
            return from_files(&self.state_dir);
        }
        let server = self.endpoint.client(Some(TIMEOUT));
        let ends = [("since", &self.since), ("until", &self.until)].map(|(name, text)| {
            text.as_ref()
                .map(|text| format!("{name}={}", utf8_percent_encode(text, NON_ALPHANUMERIC)))
        });
        let query: Vec<_> = ends.into_iter().flatten().collect();
        let is_local = server.base == USUAL_URL;
        let probe = || self.endpoint.client(Some(LOCAL_TIMEOUT)).model().map(drop);
        let alive = if is_local { probe() } else { Ok(()) };
        let error = match alive
            .and_then(|()| server.json(&format!("{path}?{}", query.join("&")), None))
        {
            Ok(answer) => return serde_json::from_value(answer).context("cannot read the answer"),
            Err(error) => error,
        };
        let Some(dir) = crate::folders::state().filter(|_| is_local) else {
            return Err(error.context(
                "the server gave no diagnosis (on its host, --state-dir reads its records)",
            ));
        };
        _ = writeln!(std::io::stderr(), "{error:#}; reading {} instead", dir.display());
        from_files(&[dir])
    }

    /// By default, the window goes back far enough to hold the end of the records.
    fn read(&self, dirs: &[PathBuf], mut window: Window) -> anyhow::Result<(Vec<Run>, Window)> {
        let unreadable = |dir: &Path| format!("cannot read records in {}", dir.display());
        let mut last_at = 0;
        for dir in dirs {
            last_at = last_at.max(Folder::within(dir).last_at().with_context(|| unreadable(dir))?);
        }
        if self.since.is_none() && self.until.is_none() && last_at < window.until {
            window.since -= window.until - last_at;
        }
        let mut runs = Vec::new();
        for dir in dirs {
            runs.extend(
                Folder::within(dir).read(&window, |_| true).with_context(|| unreadable(dir))?,
            );
        }
        runs.sort_by(|a, b| a.process.run.cmp(&b.process.run));
        runs.dedup_by(|a, b| a.process.run == b.process.run);
        Ok((runs, window))
    }

    fn print<T: Serialize>(&self, value: &T, write: fn(&mut String, &T)) -> anyhow::Result<()> {
        let mut text = String::new();
        match self.json {
            true => text = serde_json::to_string_pretty(value)? + "\n",
            false => write(&mut text, value),
        }
        // A reader that has seen enough, as `head` does, must not change the exit code.
        _ = std::io::stdout().write_all(printable(&text).as_bytes());
        Ok(())
    }
}
