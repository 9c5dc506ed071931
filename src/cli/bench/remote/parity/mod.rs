//! `weir bench parity`: record one endpoint's answers, and later hold another to them.
//!
//! The two need never run at the same time, which matters when each takes every GPU.

mod record;
mod verdict;

use std::{
    io::{Write, stdout},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand, value_parser};
use fastrand::Rng;
use serde_json::json;

use self::{
    record::{Group, Probe, Record, has_logprobs},
    verdict::Verdict,
};
use super::{
    in_parallel,
    needle::PromptFlags,
    prose::Haystack,
    target::{Reply, Target, TargetFlags},
};
use crate::cli::report::{ReportFlags, write_json};

pub const EXAMPLES: &str = "\
The two servers need not run at the same time. A replay's exit code is 1 if it fails.

Examples:
  weir bench parity record old.json http://old:30000 --lengths 2000,128000
  weir bench parity replay old.json http://new:30000";

/// The most that OpenAI's Completions allows.
const TOP_LOGPROBS: u32 = 5;
/// The probes of a length differ by up to a page, so that some end just after a cache hit does,
/// where a wrong window counts most.
const SPREAD_TOKENS: u32 = 256;

#[derive(Subcommand)]
pub enum Parity {
    /// Ask the server that is trusted, and write its logprobs and answers to a file
    #[command(after_help = EXAMPLES)]
    Record(RecordFlags),
    /// Ask another server the same, cold and then cached, and pass or fail it
    #[command(after_help = EXAMPLES)]
    Replay(ReplayFlags),
}

#[derive(Args)]
pub struct SessionFlags {
    /// The record's file
    file: PathBuf,

    #[command(flatten)]
    target: TargetFlags,

    /// Requests at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=4096))]
    concurrency: u32,

    /// Name the same twice to check a cache that has outlived a restart [default: a new one, so that
    /// the first pass is cold]
    #[arg(long, value_name = "TEXT")]
    cache_salt: Option<String>,
}

#[derive(Args)]
pub struct RecordFlags {
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    prompts: PromptFlags,

    /// Prompts of each length, with their numbers at even depths
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=1000))]
    probes: u32,
}

#[derive(Args)]
pub struct ReplayFlags {
    #[command(flatten)]
    session: SessionFlags,

    /// The limit on a length's mean distance; one probe may have three times as much
    #[arg(long, value_name = "NATS", default_value = "0.15", value_parser = nats)]
    tolerance: f64,

    #[command(flatten)]
    report: ReportFlags,
}

fn nats(text: &str) -> Result<f64, &'static str> {
    let nats = text.parse().ok().filter(|nats| (0.0..=10.0).contains(nats));
    nats.ok_or("expected a number from 0 to 10")
}

impl Parity {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Record(flags) => record(&flags),
            Self::Replay(flags) => replay(&flags),
        }
    }
}

impl SessionFlags {
    fn salt(&self) -> String {
        let new = || format!("parity-{:x}", getrandom::u64().unwrap_or_default());
        self.cache_salt.clone().unwrap_or_else(new)
    }

    /// The greedy reply to each prompt.
    fn ask(
        &self,
        target: &Target,
        record: &Record,
        salt: &str,
        prompts: &[&str],
    ) -> anyhow::Result<Vec<Reply>> {
        let fields =
            json!({"max_tokens": record.output_tokens, "temperature": 0, "cache_salt": salt});
        let fields = target.with_logprobs(fields, record.top_logprobs);
        let ask = |at: usize| target.ask(prompts[at], fields.clone());
        in_parallel(prompts.len(), self.concurrency, ask)?.into_iter().collect()
    }
}

fn record(flags: &RecordFlags) -> anyhow::Result<()> {
    let RecordFlags { session, prompts, probes } = flags;
    let path = &session.file;
    // The server that made an earlier record may be gone for good.
    ensure!(!path.exists(), "{} exists already: name a new file", path.display());
    let target = Target::connect(&session.target, prompts.route)?;
    let ruler = target.ruler(prompts.longest())?;
    let mut record =
        Record::new(target.model.clone(), prompts.route, prompts.output_tokens, TOP_LOGPROBS);
    let (mut random, salt) = (Rng::with_seed(prompts.seed), session.salt());
    for &length in &prompts.lengths {
        let haystack = |index: u32| {
            let tokens = length - SPREAD_TOKENS.min(length / 2) * index / probes;
            let depth = (f64::from(index) + 0.5) / f64::from(*probes);
            Haystack::new(&mut random, ruler.words(tokens), depth)
        };
        let haystacks: Vec<_> = (0..*probes).map(haystack).collect();
        let texts: Vec<_> = haystacks.iter().map(|haystack| haystack.prompt.as_str()).collect();
        let replies = (session.ask(&target, &record, &salt, &texts))
            .with_context(|| format!("the prompts of {length} tokens were not recorded"))?;
        ensure!(replies.iter().all(has_logprobs), "the server gave a reply without logprobs");
        let probe = |(Haystack { prompt, answer }, reply)| Probe { prompt, answer, reply };
        let probes: Vec<_> = haystacks.into_iter().zip(replies).map(probe).collect();
        let recalled = probes.iter().filter(|probe| probe.is_recalled_by(&probe.reply)).count();
        writeln!(stdout(), "{length:>8} tokens: recalled {recalled} of {}", probes.len())?;
        record.groups.push(Group { length, probes });
        write_json(path, &record)?;
    }
    Ok(writeln!(stdout(), "wrote {}", path.display())?)
}

fn replay(flags: &ReplayFlags) -> anyhow::Result<()> {
    let session = &flags.session;
    let record = Record::read(&session.file)?;
    let target = Target::connect(&session.target, record.route)?;
    let save = |verdicts: &[Verdict], passed: bool| {
        let results = json!({"tolerance": flags.tolerance, "passed": passed, "verdicts": verdicts});
        flags.report.save(&target.report(results))
    };
    save(&[], false)?;
    writeln!(stdout(), "  tokens  pass    cached  distance   worst  recalled  before  result")?;
    let (salt, mut verdicts) = (session.salt(), Vec::new());
    for group in &record.groups {
        let prompts: Vec<_> = group.probes.iter().map(|probe| probe.prompt.as_str()).collect();
        // All are sent once before any is sent again, so that a hit finds a slot that others have used.
        for pass in ["cold", "cached"] {
            let replies = (session.ask(&target, &record, &salt, &prompts))
                .with_context(|| format!("a prompt of {} tokens failed", group.length))?;
            let verdict = Verdict::of(group, pass, &replies, flags.tolerance);
            print(&verdict)?;
            verdicts.push(verdict);
            save(&verdicts, false)?;
        }
    }
    if verdicts.iter().all(|verdict| verdict.cached_share == 0.0) {
        writeln!(stdout(), "The server reported no cache hit, so its cache may be unchecked.")?;
    }
    let failed = verdicts.iter().filter(|verdict| !verdict.faults.is_empty()).count();
    save(&verdicts, failed == 0)?;
    ensure!(failed == 0, "{failed} of {} checks failed", verdicts.len());
    Ok(writeln!(stdout(), "passed")?)
}

fn print(verdict: &Verdict) -> std::io::Result<()> {
    let Verdict { length, pass, probes, mean_distance, worst_distance, faults, .. } = verdict;
    let cached = 100.0 * verdict.cached_share;
    let [now, before] =
        [verdict.recalled, verdict.recalled_by_reference].map(|count| format!("{count}/{probes}"));
    let result =
        if faults.is_empty() { "ok".into() } else { format!("FAILED: {}", faults.join("; ")) };
    writeln!(
        stdout(),
        "{length:8}  {pass:6}  {cached:5.0}%  {mean_distance:8.4}  {worst_distance:6.3}  {now:>8}  {before:>6}  {result}"
    )
}
