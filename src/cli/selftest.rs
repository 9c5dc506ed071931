//! `weir selftest`: every kernel against the CPU reference, on this machine's device.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::backends::BackendFlags;
use crate::backend::cases::{self, Case, Verdict};

/// What the self-test and the kernel benchmarks share.
#[derive(Args, Clone, Debug)]
pub struct CaseFlags {
    #[command(flatten)]
    pub backend: BackendFlags,

    /// Run only the cases whose name contains this, such as moe/ or flash
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,

    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

impl CaseFlags {
    /// The cases to run, and the width of their names.
    pub fn select(&self, mut cases: Vec<Case>) -> Result<(Vec<Case>, usize)> {
        let filter = self.filter.as_deref().unwrap_or_default();
        cases.retain(|case| case.name.contains(filter));
        let width = cases.iter().map(|case| case.name.len()).max();
        Ok((cases, width.with_context(|| format!("--filter: no case's name contains {filter:?}"))?))
    }

    /// Rewrites the JSON file, so that a run that is cut short leaves what it has.
    pub fn save(&self, report: &Value) -> Result<()> {
        let write = |path: &Path| {
            std::fs::write(path, format!("{report:#}\n"))
                .with_context(|| format!("cannot write {}", path.display()))
        };
        self.json.as_deref().map_or(Ok(()), write)
    }
}

pub fn run(flags: &CaseFlags) -> Result<()> {
    let mut device = flags.backend.open(1, false)?.remove(0);
    let caps = device.caps().clone();
    let (cases, width) = flags.select(cases::all(caps.activation))?;
    let (mut out, mut results, mut failed) = (std::io::stdout(), Vec::new(), 0);
    writeln!(
        out,
        "{} on {}\n\n{:width$}  result  error, as a share of its limit",
        caps.backend, caps.device, "case"
    )?;
    for case in &cases {
        let name = &case.name;
        results.push(match pollster::block_on(case.check(&mut *device)) {
            Verdict::Passed(error) => {
                writeln!(out, "{name:width$}  ok      {error:.2}")?;
                json!({"name": name, "passed": true, "error": error})
            }
            Verdict::Failed(reason) => {
                failed += 1;
                writeln!(out, "{name:width$}  FAILED  {reason}")?;
                json!({"name": name, "passed": false, "reason": reason})
            }
        });
        flags.save(&json!({"version": 1, "backend": caps.backend, "device": caps.device, "cases": results}))?;
    }
    writeln!(out, "\n{} passed, {failed} failed", cases.len() - failed)?;
    ensure!(
        failed == 0,
        "{failed} of {} cases disagree with the reference on {}",
        cases.len(),
        caps.device
    );
    Ok(())
}
