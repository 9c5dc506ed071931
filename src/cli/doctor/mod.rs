//! `weir doctor`: asks a server for its diagnosis, or makes one from its records, and prints it.

mod text;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, ensure};
use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use self::text::{write_report, write_timeline};
use super::records::{RecordFlags, unreadable};
use crate::{
    doctor::{self, State, Timeline},
    telemetry::{Window, journal::Folder, record::Run},
};

pub const EXAMPLES: &str = "\
The exit code is 0 if the server is healthy or has recovered, 3 if overloaded, 4 if degraded, 5 if stuck. \
Without a URL or a folder, it asks the usual port, and if nothing answers there reads the usual folder.

Examples:
  weir doctor http://router:30000 --since 12h
  weir doctor --state-dir /var/lib/weir --until 2026-01-31T04:00:00Z
  weir doctor --request chatcmpl-5c1e07a2b6f04d3e9a8b7c6d";

#[derive(Args)]
pub struct DoctorFlags {
    #[command(flatten)]
    records: RecordFlags,

    /// Show this request's timeline instead
    #[arg(long, value_name = "ID")]
    request: Option<String>,
}

pub fn run(DoctorFlags { records: flags, request }: &DoctorFlags) -> anyhow::Result<ExitCode> {
    let window = Window { request: request.clone(), ..flags.window()? };
    if let Some(id) = request {
        let path = format!("/observe/requests/{}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        let timeline = flags.obtain(&path, "diagnosis", |dirs| {
            Timeline::of(id, read(flags, dirs, window)?.0)
                .context("no request of this id is recorded; --since looks further back")
        })?;
        flags.print(&timeline, write_timeline)?;
        return Ok(ExitCode::SUCCESS);
    }
    let report = flags.obtain("/observe/doctor", "diagnosis", |dirs| {
        let (runs, window) = read(flags, dirs, window)?;
        ensure!(!runs.is_empty(), "nothing was recorded in this window");
        Ok(doctor::examine(runs, &window))
    })?;
    flags.print(&report, write_report)?;
    Ok(ExitCode::from(match report.state {
        State::Healthy | State::Recovered => 0,
        State::Overloaded => 3,
        State::Degraded => 4,
        State::Stuck => 5,
    }))
}

/// By default, the window goes back far enough to hold the end of the records.
fn read(
    flags: &RecordFlags,
    dirs: &[PathBuf],
    mut window: Window,
) -> anyhow::Result<(Vec<Run>, Window)> {
    let mut last_at = 0;
    for dir in dirs {
        last_at = last_at.max(Folder::within(dir).last_at().with_context(|| unreadable(dir))?);
    }
    if flags.has_usual_window() && last_at < window.until {
        window.since -= window.until - last_at;
    }
    let mut runs = Vec::new();
    for dir in dirs {
        runs.extend(Folder::within(dir).read(&window, |_| true).with_context(|| unreadable(dir))?);
    }
    runs.sort_by(|a, b| a.process.run.cmp(&b.process.run));
    runs.dedup_by(|a, b| a.process.run == b.process.run);
    Ok((runs, window))
}
