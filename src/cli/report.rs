//! The JSON files that the self-test and the benchmarks write.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use clap::Args;
use serde::Serialize;

#[derive(Args, Clone, Debug)]
pub struct ReportFlags {
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

impl ReportFlags {
    /// Rewrites the file, if one is asked for, so that a run that is cut short leaves what it has.
    pub fn save(&self, report: &impl Serialize) -> anyhow::Result<()> {
        self.json.as_deref().map_or(Ok(()), |path| write_json(path, report))
    }
}

/// Ctrl-C or a full disk leaves the file as it was.
pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    let text = serde_json::to_string_pretty(value)? + "\n";
    // A link, a pipe or /dev/stdout must be written through, not replaced.
    let written = if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        fs::write(path, text)
    } else {
        let partial = path.with_added_extension("partial");
        let written = fs::write(&partial, text).and_then(|()| fs::rename(&partial, path));
        written.inspect_err(|_| drop(fs::remove_file(&partial)))
    };
    written.with_context(|| format!("cannot write {}", path.display()))
}
