//! `weir bench serve`: streams against an endpoint, timed by the client.

use std::{
    collections::BTreeMap,
    io::{Write, stdout},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, builder::ArgPredicate, value_parser};
use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use super::{
    in_parallel, mean,
    prose::filler,
    target::{Route, Target, TargetFlags, Usage, has_output},
};
use crate::cli::{endpoint::Rejection, report::ReportFlags};

pub const EXAMPLES: &str = "\
Examples:
  weir bench serve http://127.0.0.1:30000 --concurrency 1,64 --json speed.json
  # Mostly cached, as agents' turns are.
  weir bench serve --request-rate 5 --requests 300 \\
      --prompt-tokens 140000 --shared-tokens 135000";

const HEADING: &str = "\
streams  done  refused  failed    req/s  goodput  output tok/s  prompt tok/s  cached  \
first token ms    99%  per token ms    99%  99% gap ms";

#[derive(Args)]
pub struct LoadFlags {
    #[command(flatten)]
    target: TargetFlags,

    /// Whether to call /v1/completions or /v1/chat/completions
    #[arg(long, value_name = "ROUTE", default_value = "completions")]
    route: Route,

    /// Streams at once; each number is a run of its own [with --request-rate: 1024]
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,8,32")]
    #[arg(default_value_if("request_rate", ArgPredicate::IsPresent, "1024"))]
    #[arg(value_parser = value_parser!(u32).range(1..=4096))]
    concurrency: Vec<u32>,

    /// Requests in each run [default: four for each stream]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    requests: Option<u32>,

    /// Send at random times, this many a second on average, instead of when a stream is free
    #[arg(long, value_name = "N", requires = "requests", value_parser = rate)]
    request_rate: Option<f64>,

    /// The length of each prompt
    #[arg(long, value_name = "TOKENS", default_value_t = 1024, value_parser = value_parser!(u32).range(1..=1 << 24))]
    prompt_tokens: u32,

    /// How much of each prompt all share; it is sent once before the first run
    #[arg(long, value_name = "TOKENS", default_value_t = 0)]
    shared_tokens: u32,

    /// The length of each reply, which is asked for with ignore_eos
    #[arg(long, value_name = "TOKENS", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    output_tokens: u32,

    /// Goodput counts a request only if its first token came within this
    #[arg(long, value_name = "MS", default_value_t = 5000)]
    first_token_target: u32,

    /// Goodput counts a request only if its later tokens took no more than this each, on average
    #[arg(long, value_name = "MS", default_value_t = 50)]
    per_token_target: u32,

    /// The seed of prompts and arrival times [default: a new one, so that no earlier prompt is cached]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    #[command(flatten)]
    report: ReportFlags,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.001..=1e6).contains(rate));
    rate.ok_or("expected a number from 0.001 to 1000000")
}

pub fn run(flags: &LoadFlags) -> anyhow::Result<()> {
    ensure!(
        flags.shared_tokens < flags.prompt_tokens,
        "--shared-tokens must be less than --prompt-tokens"
    );
    let target = Target::connect(&flags.target, flags.route)?;
    let seed = flags.seed.unwrap_or_else(|| getrandom::u32().unwrap_or_default().into());
    let save = |runs: &[Summary]| {
        let targets =
            json!({"first_token": flags.first_token_target, "per_token": flags.per_token_target});
        flags
            .report
            .save(&target.report(json!({"seed": seed, "targets_ms": targets, "runs": runs})))
    };
    save(&[])?;
    let (mut random, mut runs) = (Rng::with_seed(seed), Vec::new());
    let load = Load::prepare(flags, &target, &mut random)?;
    writeln!(stdout(), "{HEADING}")?;
    for &concurrency in &flags.concurrency {
        let summary = load.run(concurrency, &mut random)?;
        summary.print()?;
        runs.push(summary);
        save(&runs)?;
    }
    let failed: usize = runs.iter().map(|run| run.failed).sum();
    ensure!(failed == 0, "{failed} requests failed");
    Ok(())
}

struct Load<'a> {
    flags: &'a LoadFlags,
    target: &'a Target,
    shared_text: String,
    own_words: usize,
}

impl<'a> Load<'a> {
    fn prepare(flags: &'a LoadFlags, target: &'a Target, random: &mut Rng) -> anyhow::Result<Self> {
        let ruler = target.ruler(flags.prompt_tokens)?;
        let shared_words =
            if flags.shared_tokens > 0 { ruler.words(flags.shared_tokens) } else { 0 };
        let own_words = ruler.words(flags.prompt_tokens).saturating_sub(shared_words);
        let shared_text = filler(random, shared_words);
        if shared_words > 0 {
            target.ask(&shared_text, json!({"max_tokens": 1})).context("the shared text failed")?;
        }
        Ok(Self { flags, target, shared_text, own_words })
    }

    fn run(&self, concurrency: u32, random: &mut Rng) -> anyhow::Result<Summary> {
        let mut due = Duration::ZERO;
        let plan_one = |_| {
            let gap = self.flags.request_rate.map(|rate| -(1.0 - random.f64()).ln() / rate);
            due += Duration::from_secs_f64(gap.unwrap_or(0.0));
            (random.u64(..), gap.map(|_| due))
        };
        let plan: Vec<_> =
            (0..self.flags.requests.unwrap_or(4 * concurrency)).map(plan_one).collect();
        let started = Instant::now();
        let outcomes = in_parallel(plan.len(), concurrency, |at| {
            let (seed, due) = plan[at];
            self.stream(seed, due.map(|due| started + due))
        })?;
        Ok(Summary::of(self.flags, concurrency, started.elapsed(), outcomes))
    }

    /// Times run from `due`, if there is one, so that a late start does not hide a slow server.
    fn stream(&self, seed: u64, due: Option<Instant>) -> anyhow::Result<Timing> {
        let prompt = self.shared_text.clone() + &filler(&mut Rng::with_seed(seed), self.own_words);
        let fields = json!({
            "max_tokens": self.flags.output_tokens,
            "ignore_eos": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let body = self.target.body(&prompt, fields);
        let sent = due.unwrap_or_else(Instant::now);
        thread::sleep(sent.saturating_duration_since(Instant::now()));
        let (mut outputs_ms, mut usage) = (Vec::new(), None);
        for event in self.target.stream(body)? {
            let (at, event) = (sent.elapsed(), event?);
            outputs_ms.extend(has_output(&event).then_some(at.as_secs_f64() * 1e3));
            usage = Usage::of(&event).or(usage);
        }
        let usage = usage.context("the reply ended without its usage")?;
        ensure!(
            !outputs_ms.is_empty(),
            "the reply had no text; asking for logprobs in --extra-body shows every token"
        );
        Ok(Timing { outputs_ms, usage })
    }
}

/// One completed request.
struct Timing {
    /// When each event with output came. There is at least one.
    outputs_ms: Vec<f64>,
    usage: Usage,
}

impl Timing {
    fn first_ms(&self) -> f64 {
        self.outputs_ms[0]
    }

    fn last_ms(&self) -> f64 {
        self.outputs_ms[self.outputs_ms.len() - 1]
    }

    /// By the server's count of tokens, since one event may hold several.
    fn per_token_ms(&self) -> Option<f64> {
        let later_tokens = self.usage.completion_tokens.saturating_sub(1);
        (later_tokens > 0).then(|| (self.last_ms() - self.first_ms()) / later_tokens as f64)
    }

    fn meets_targets(&self, flags: &LoadFlags) -> bool {
        self.first_ms() <= flags.first_token_target.into()
            && self.per_token_ms().is_none_or(|ms| ms <= flags.per_token_target.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Spread {
    mean: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

impl Spread {
    /// Percentiles are by nearest rank.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let mean = mean(values.iter().copied())?;
        let [p50, p90, p99, max] =
            [50, 90, 99, 100].map(|percent| values[(values.len() * percent).div_ceil(100) - 1]);
        Some(Self { mean, p50, p90, p99, max })
    }
}

/// One run. Rates and times are those of the completed requests.
#[derive(Serialize)]
struct Summary {
    concurrency: u32,
    request_rate: Option<f64>,
    seconds: f64,
    completed: usize,
    /// With 429 or 503. They are not sent again.
    refused: usize,
    failed: usize,
    /// How many requests failed with each message.
    errors: BTreeMap<String, usize>,
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    requests_per_second: f64,
    goodput_per_second: f64,
    prompt_tokens_per_second: f64,
    output_tokens_per_second: f64,
    first_token_ms: Option<Spread>,
    per_token_ms: Option<Spread>,
    /// Between the events of a stream.
    gap_ms: Option<Spread>,
    request_ms: Option<Spread>,
}

impl Summary {
    fn of(
        flags: &LoadFlags,
        concurrency: u32,
        took: Duration,
        outcomes: Vec<anyhow::Result<Timing>>,
    ) -> Self {
        let (mut done, mut refused, mut errors) = (Vec::new(), 0, BTreeMap::new());
        for outcome in outcomes {
            match outcome {
                Ok(timing) => done.push(timing),
                Err(why) if why.downcast_ref().is_some_and(Rejection::is_overload) => refused += 1,
                Err(why) => *errors.entry(format!("{why:#}")).or_default() += 1,
            }
        }
        let seconds = took.as_secs_f64();
        let total = |count: fn(&Usage) -> u64| done.iter().map(|t| count(&t.usage)).sum::<u64>();
        let (prompt_tokens, output_tokens) =
            (total(|usage| usage.prompt_tokens), total(|usage| usage.completion_tokens));
        let good = done.iter().filter(|timing| timing.meets_targets(flags)).count();
        let gaps = done.iter().flat_map(|timing| timing.outputs_ms.windows(2));
        Self {
            concurrency,
            request_rate: flags.request_rate,
            seconds,
            completed: done.len(),
            refused,
            failed: errors.values().sum(),
            errors,
            prompt_tokens,
            cached_tokens: total(|usage| usage.cached_tokens),
            output_tokens,
            requests_per_second: done.len() as f64 / seconds,
            goodput_per_second: good as f64 / seconds,
            prompt_tokens_per_second: prompt_tokens as f64 / seconds,
            output_tokens_per_second: output_tokens as f64 / seconds,
            first_token_ms: Spread::of(done.iter().map(Timing::first_ms)),
            per_token_ms: Spread::of(done.iter().filter_map(Timing::per_token_ms)),
            gap_ms: Spread::of(gaps.map(|pair| pair[1] - pair[0])),
            request_ms: Spread::of(done.iter().map(Timing::last_ms)),
        }
    }

    fn print(&self) -> std::io::Result<()> {
        let ms = |spread: Option<Spread>, pick: fn(Spread) -> f64, digits: usize| {
            spread.map_or("-".into(), |spread| format!("{:.digits$}", pick(spread)))
        };
        writeln!(
            stdout(),
            "{:7} {:5} {:8} {:7} {:8.2} {:8.2} {:13.1} {:13.0} {:6.0}% {:>15} {:>6} {:>13} {:>6} {:>11}",
            self.concurrency,
            self.completed,
            self.refused,
            self.failed,
            self.requests_per_second,
            self.goodput_per_second,
            self.output_tokens_per_second,
            self.prompt_tokens_per_second,
            100.0 * self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64,
            ms(self.first_token_ms, |spread| spread.p50, 0),
            ms(self.first_token_ms, |spread| spread.p99, 0),
            ms(self.per_token_ms, |spread| spread.p50, 2),
            ms(self.per_token_ms, |spread| spread.p99, 2),
            ms(self.gap_ms, |spread| spread.p99, 1),
        )?;
        self.errors
            .iter()
            .try_for_each(|(why, count)| writeln!(stdout(), "  {count} failed: {why}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let spread = Spread::of((1..=200).rev().map(f64::from));
        assert_eq!(
            spread,
            Some(Spread { mean: 100.5, p50: 100., p90: 180., p99: 198., max: 200. })
        );
        assert_eq!(Spread::of([].into_iter()), None);
    }

    #[test]
    fn an_event_that_holds_several_tokens_counts_as_that_many() {
        let timing = |completion_tokens| Timing {
            outputs_ms: vec![100.0, 130.0, 160.0],
            usage: Usage { completion_tokens, ..Usage::default() },
        };
        assert_eq!((timing(7).per_token_ms(), timing(1).per_token_ms()), (Some(10.0), None));
    }
}
