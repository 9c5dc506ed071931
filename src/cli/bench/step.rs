//! `weir bench step`: one rank's whole decode and prefill steps, and where their time goes.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use serde::Serialize;
use serde_json::json;

use super::timing::{Limits, time};
use crate::backend::{Backend, Timed, Trial};
use crate::cli::backends::BackendFlags;
use crate::cli::device::MemoryFlags;
use crate::cli::report::ReportFlags;
use crate::model::Config;
use crate::ops::Op;
use crate::runner::{Rehearsal, Scene, decode_bytes};

/// Unless `--max-total-tokens` says otherwise, steps that need a larger pool are left out.
const MAX_POOL_TOKENS: u64 = 5 << 20;

#[derive(Args, Clone, Debug)]
pub struct StepFlags {
    /// A folder with the model's config.json; the weights and the cache are made up
    #[arg(long, alias = "model", value_name = "DIR")]
    model_path: PathBuf,

    /// Decode steps to time, by their rows; 0 for none
    #[arg(long, value_name = "ROWS,..", value_delimiter = ',', default_value = "1,32,256")]
    decode: Vec<u32>,

    /// Prefill chunks to time, by their tokens; 0 for none
    #[arg(long, value_name = "TOKENS,..", value_delimiter = ',', default_value = "8192")]
    prefill: Vec<u32>,

    /// The length of each sequence, the step included
    #[arg(long, value_name = "TOKENS,..", value_delimiter = ',', default_value = "4096", value_parser = value_parser!(u32).range(1..=1 << 20))]
    contexts: Vec<u32>,

    /// First try each kernel's variants in these steps, and keep the fastest for this kind of card
    #[arg(long)]
    tune: bool,

    #[command(flatten)]
    report: ReportFlags,

    #[command(flatten)]
    backend: BackendFlags,

    #[command(flatten)]
    memory: MemoryFlags,
}

/// The launches of one kernel for one kind of op.
#[derive(Serialize)]
struct Line {
    name: String,
    launches: usize,
    microseconds: f64,
}

#[derive(Serialize)]
struct Measured {
    name: String,
    rows: u32,
    context: u32,
    milliseconds: f64,
    tokens_per_second: f64,
    /// Decode steps only: the least that the step reads, over its time.
    gb_s: Option<f64>,
    profile: Vec<Line>,
    trials: Vec<Tried>,
}

#[derive(Serialize)]
struct Tried {
    site: String,
    variant: String,
    kept: bool,
    profile: Vec<Line>,
}

impl StepFlags {
    fn scenes(&self) -> Vec<Scene> {
        let sizes = [(&self.decode, true), (&self.prefill, false)];
        let sizes =
            sizes.into_iter().flat_map(|(all, decode)| all.iter().map(move |&rows| (rows, decode)));
        let at_each_context = |(rows, decode): (u32, bool)| {
            let least = if decode { 1 } else { rows };
            self.contexts.iter().map(move |&context| Scene {
                rows,
                decode,
                context: context.max(least),
            })
        };
        sizes.filter(|&(rows, _)| rows > 0).flat_map(at_each_context).collect()
    }
}

pub fn run(flags: &StepFlags) -> Result<()> {
    let (config, scenes) = (Config::read(&flags.model_path)?, flags.scenes());
    ensure!(!scenes.is_empty(), "--decode and --prefill leave no step to time");
    let mut settings = flags.memory.settings(&config)?;
    let needed =
        scenes.iter().map(Scene::pool_tokens).filter(|&tokens| tokens <= MAX_POOL_TOKENS).max();
    settings.pool_tokens =
        settings.pool_tokens.or(needed.max(settings.context_tokens.map(u64::from)));
    let device = &mut *flags.backend.open(1, false)?.remove(0);
    let (caps, limits, ranks) =
        (device.caps().clone(), Limits::measure(device)?, flags.memory.tp_size);
    let mut out = std::io::stdout();
    writeln!(out, "{} on {}: {limits}", caps.backend, caps.device)?;
    writeln!(out, "rank 0 of {ranks}, on dummy weights and without the sums between ranks")?;

    let (mut rehearsal, mut steps) =
        (Rehearsal::new(&config, &settings, ranks, device)?, Vec::new());
    for (index, &scene) in scenes.iter().enumerate() {
        let name = format!(
            "{} rows={} context={}",
            if scene.decode { "decode" } else { "prefill" },
            scene.rows,
            scene.context
        );
        let ops = match rehearsal.stage(scene, device) {
            Ok(ops) => ops,
            Err(error) => {
                writeln!(out, "\n{name}: not run: {error:#}")?;
                continue;
            }
        };
        // A program serves every context, so it is tuned at the first.
        let tune = flags.tune && index % flags.contexts.len() == 0;
        let step = measure(name, scene, &ops, tune, device)?;
        print(&step, limits, &mut out)?;
        steps.push(step);
        let (backend, device) = (caps.backend, &caps.device);
        let report = json!({"version": 1, "backend": backend, "device": device, "limits": limits, "ranks": ranks, "steps": steps});
        flags.report.save(&report)?;
    }
    ensure!(!steps.is_empty(), "no step could run");
    Ok(())
}

fn measure(
    name: String,
    scene: Scene,
    ops: &[Op],
    tune: bool,
    device: &mut dyn Backend,
) -> Result<Measured> {
    let tried = |Trial { site, variant, launches, kept }| Tried {
        site,
        variant,
        kept,
        profile: lines(&launches, |timed| timed.kernel.into()),
    };
    let trials = if tune { device.tune(ops)?.into_iter().map(tried).collect() } else { Vec::new() };
    let program = device.prepare(ops)?;
    let seconds = time(device, |device| device.run(program))?;
    let launches = match device.profile(ops)? {
        Some(launches) => launches,
        None => time_apart(ops, device)?,
    };
    let mut profile = lines(&launches, |timed| match (label(&ops[timed.op]), timed.kernel) {
        (label, kernel) if kernel == ops[timed.op].name() => label,
        (label, kernel) => format!("{label}: {kernel}"),
    });
    profile.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));
    let bytes = scene.decode.then(|| decode_bytes(ops, scene, device)).transpose()?;
    Ok(Measured {
        name,
        rows: scene.rows,
        context: scene.context,
        milliseconds: seconds * 1e3,
        tokens_per_second: f64::from(scene.rows) / seconds,
        gb_s: bytes.map(|bytes| bytes as f64 / seconds / 1e9),
        profile,
        trials,
    })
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
fn lines(launches: &[Timed], name_of: impl Fn(&Timed) -> String) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for timed in launches {
        let (name, microseconds) = (name_of(timed), timed.seconds * 1e6);
        match lines.iter_mut().find(|line| line.name == name) {
            Some(line) => {
                (line.launches, line.microseconds) =
                    (line.launches + 1, line.microseconds + microseconds)
            }
            None => lines.push(Line { name, launches: 1, microseconds }),
        }
    }
    lines
}

fn print(step: &Measured, limits: Limits, out: &mut impl Write) -> Result<()> {
    let Measured { name, milliseconds, tokens_per_second, .. } = step;
    let traffic = step.gb_s.map(|gb_s| {
        format!(", {gb_s:.0} GB/s ({:.0}% of a copy)", 100.0 * gb_s / limits.copy_gb_s)
    });
    writeln!(
        out,
        "\n{name}: {milliseconds:.3} ms, {tokens_per_second:.0} tok/s{}",
        traffic.unwrap_or_default()
    )?;
    let each = |line: &Line| line.microseconds / line.launches as f64;
    for trials in step.trials.chunk_by(|a, b| a.site == b.site) {
        writeln!(out, "  {}: microseconds of each variant's launches", trials[0].site)?;
        for Tried { variant, kept, profile, .. } in trials {
            let times: Vec<_> = profile.iter().map(|line| format!("{:.1}", each(line))).collect();
            writeln!(
                out,
                "  {} {:>20}  {variant}",
                if *kept { '*' } else { ' ' },
                times.join(" + ")
            )?;
        }
    }
    let width = step.profile.iter().map(|line| line.name.len()).max().unwrap_or(0);
    let total: f64 = step.profile.iter().map(|line| line.microseconds).sum();
    writeln!(out, "  {:width$}  launches  microseconds each  share", "op")?;
    for line in &step.profile {
        let share = 100.0 * line.microseconds / total;
        writeln!(
            out,
            "  {:width$}  {:8}  {:17.1}  {share:4.1}%",
            line.name,
            line.launches,
            each(line)
        )?;
    }
    Ok(())
}
