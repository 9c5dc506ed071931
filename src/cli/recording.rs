//! The flight recorder's flags, and its start and stop.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::Context;
use clap::Args;

use super::{
    settings::Settings,
    values::{MEGABYTE, megabytes},
};
use crate::{
    telemetry::{
        Recorder,
        journal::Folder,
        record::{Process, run_name},
    },
    transport::Node,
};

/// Kept here, so that however the command ends, [`stop`] can record it.
static RECORDER: OnceLock<Arc<Recorder>> = OnceLock::new();

#[derive(Args, Clone)]
#[command(next_help_heading = "Flight recorder")]
pub struct RecordingFlags {
    /// Where records are kept; processes may share it [default: ~/.local/state/weir]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The most that the records in that folder may take; 0 keeps none
    #[arg(long, value_name = "MB", default_value = "512", value_parser = megabytes)]
    recorder_size: f64,

    /// With its role, names this process in the records, across restarts [default: HOSTNAME:PORT]
    #[arg(long, value_name = "NAME")]
    instance_name: Option<String>,
}

fn host_name() -> String {
    let kernels = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    let name = kernels.or_else(|| std::env::var("HOSTNAME").ok());
    name.map_or("localhost".into(), |name| name.trim().into())
}

impl RecordingFlags {
    pub fn start(
        &self,
        role: &str,
        port: u16,
        node: &Node,
        settings: &Settings,
    ) -> anyhow::Result<Arc<Recorder>> {
        let process = Process {
            run: run_name(node.incarnation),
            instance: self.instance_name.clone().unwrap_or(format!("{}:{port}", host_name())),
            role: role.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            settings: settings.public(),
            changes: Vec::new(),
        };
        let journal = self.folder()?.map(|folder| (folder, (self.recorder_size * MEGABYTE) as u64));
        let recorder = Recorder::start(process, journal)?;
        Ok(RECORDER.get_or_init(|| recorder).clone())
    }

    /// A folder that was asked for must work. Without the usual one, serving still can.
    fn folder(&self) -> anyhow::Result<Option<Folder>> {
        if self.recorder_size == 0.0 {
            return Ok(None);
        }
        let dir = self.state_dir.clone().or_else(crate::folders::state);
        let opened = dir.context("there is no home folder").and_then(|dir| {
            let folder = Folder::within(&dir);
            folder.create().with_context(|| format!("cannot use {}", dir.display()))?;
            Ok(folder)
        });
        match opened {
            Err(error) if self.state_dir.is_none() => {
                tracing::warn!("nothing will be recorded without --state-dir: {error:#}");
                Ok(None)
            }
            opened => opened.map(Some).context("--state-dir"),
        }
    }
}

/// Records how the command has ended, if it was one that records.
pub fn stop<T>(result: &anyhow::Result<T>) {
    if let Some(recorder) = RECORDER.get() {
        recorder.stop(result.as_ref().err().map(|error| format!("{error:#}")));
    }
}
