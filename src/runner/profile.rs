//! What the step benchmark reports: a step's time, and the share of each kernel in it.

use anyhow::Result;
use serde::Serialize;

use super::benchmark::{LinkTraffic, StepBenchmark};
use super::synthetic::StepCase;
use crate::backend::timing::{mean_seconds, time};
use crate::backend::{Backend, Timed, Trial};
use crate::ops::Op;

/// The launches of one kernel for one kind of op.
#[derive(Serialize)]
pub struct KernelTime {
    pub name: String,
    pub launches: usize,
    pub microseconds: f64,
}

#[derive(Serialize)]
pub struct StepProfile {
    pub name: String,
    /// All of the step's rows, including those of drafts.
    pub rows: u32,
    pub drafts: u32,
    pub context: u32,
    /// The pool is too small for all the sequences, so they share earlier pages.
    pub shares_pages: bool,
    pub milliseconds: f64,
    /// The rate if no draft is accepted.
    pub tokens_per_second: f64,
    /// Decode steps only: the least that the step reads, over its time.
    pub gb_s: Option<f64>,
    pub links: LinkTraffic,
    pub profile: Vec<KernelTime>,
    pub trials: Vec<VariantTime>,
}

/// One variant that tuning tried for an op at one shape.
#[derive(Serialize)]
pub struct VariantTime {
    pub site: String,
    pub variant: String,
    pub kept: bool,
    pub profile: Vec<KernelTime>,
}

impl StepBenchmark {
    /// Times and profiles a case that [fits](StepCase::check). `trials` are those of its tuning.
    pub fn measure(&mut self, case: StepCase, trials: Vec<Trial>) -> Result<StepProfile> {
        self.stage(case)?;
        let seconds = mean_seconds(|runs| self.run(runs))?;
        let launches = self.inspect(named_launches)?.concat();
        let mut profile = sum_by_name(launches);
        profile.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));
        let bytes = (case.chunk == 0).then(|| self.decode_bytes(case.context)).transpose()?;
        let tried = |Trial { site, variant, launches, kept }| {
            let profile =
                sum_by_name(launches.iter().map(|timed| (timed.kernel.into(), timed.seconds)));
            VariantTime { site, variant, kept, profile }
        };
        Ok(StepProfile {
            name: case.to_string(),
            rows: case.rows(),
            drafts: case.drafts,
            context: case.context,
            shares_pages: case.shares_pages(self.layout()),
            milliseconds: seconds * 1e3,
            tokens_per_second: f64::from(case.requests + case.chunk) / seconds,
            gb_s: bytes.map(|bytes| bytes as f64 / seconds / 1e9),
            links: self.link_traffic(),
            profile,
            trials: trials.into_iter().map(tried).collect(),
        })
    }
}

/// The name and the seconds of each launch of a program.
fn named_launches(ops: &[Op], device: &mut dyn Backend) -> Result<Vec<(String, f64)>> {
    let launches = match device.profile(ops)? {
        Some(launches) => launches,
        None => time_apart(ops, device)?,
    };
    let named = |Timed { op, kernel, seconds }| match label(&ops[op]) {
        label if kernel == ops[op].name() => (label, seconds),
        label => (format!("{label}: {kernel}"), seconds),
    };
    Ok(launches.into_iter().map(named).collect())
}

/// For a backend without a clock of its own: runs each kind of op as a program by itself.
fn time_apart(ops: &[Op], device: &mut dyn Backend) -> Result<Vec<Timed>> {
    let (labels, mut launches): (Vec<_>, Vec<_>) = (ops.iter().map(label).collect(), Vec::new());
    for first in (0..ops.len()).filter(|&op| !labels[..op].contains(&labels[op])) {
        let alike: Vec<_> = (first..ops.len()).filter(|&op| labels[op] == labels[first]).collect();
        let program =
            device.prepare(&alike.iter().map(|&op| ops[op].clone()).collect::<Vec<_>>())?;
        let seconds = time(device, |device| device.run(program))? / alike.len() as f64;
        launches.extend(alike.into_iter().map(|op| Timed { op, kernel: ops[op].name(), seconds }));
    }
    Ok(launches)
}

/// An op's name, and what tells it from the others of that name in a layer.
fn label(op: &Op) -> String {
    match op {
        Op::Project(op) => format!(
            "project {} to {}",
            op.x.width,
            op.parts.iter().map(|(_, out)| out.width).sum::<u32>()
        ),
        Op::Append(op) => format!("append ratio {}", op.compressors.first().map_or(0, |c| c.ratio)),
        Op::SparseAttention(op) => {
            format!("sparse_attention ratio {}", op.entries.map_or(0, |entries| entries.ratio))
        }
        _ => op.name().into(),
    }
}

/// Adds up the launches of each name.
fn sum_by_name(launches: impl IntoIterator<Item = (String, f64)>) -> Vec<KernelTime> {
    let mut lines: Vec<KernelTime> = Vec::new();
    for (name, seconds) in launches {
        let microseconds = seconds * 1e6;
        match lines.iter_mut().find(|line| line.name == name) {
            Some(line) => {
                (line.launches, line.microseconds) =
                    (line.launches + 1, line.microseconds + microseconds)
            }
            None => lines.push(KernelTime { name, launches: 1, microseconds }),
        }
    }
    lines
}
