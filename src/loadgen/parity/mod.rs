//! Parity: record one endpoint's answers, and later compare another's with them.
//!
//! The two need never run at the same time, which matters when each takes every GPU.

mod record;
mod verdict;

use anyhow::{Context, ensure};
use fastrand::Rng;
use serde_json::{Value, json};

use self::record::{Group, Probe, has_logprobs};
pub use self::{record::Record, verdict::Verdict};
use super::{
    in_parallel,
    prose::Haystack,
    target::{Reply, Target},
};

/// The most that OpenAI's Completions allows.
const TOP_LOGPROBS: u32 = 5;
/// The probes of a length differ by up to a page, so that some end just after a cache hit does,
/// where a wrong window counts most.
const SPREAD_TOKENS: u32 = 256;

pub struct RecordOptions {
    /// Prompt lengths in tokens, which are met only roughly.
    pub lengths: Vec<u32>,
    /// Prompts of each length, with their numbers at even depths.
    pub probes: u32,
    pub output_tokens: u32,
    /// Of the text and the numbers.
    pub seed: u64,
}

/// A recording or a replay, all of whose requests share one cache salt.
pub struct Session {
    target: Target,
    concurrency: u32,
    cache_salt: String,
}

impl Session {
    /// Without a `cache_salt` it makes a new one, so that the first pass is cold.
    pub fn new(target: Target, concurrency: u32, cache_salt: Option<String>) -> Self {
        let new = || format!("parity-{:x}", getrandom::u64().unwrap_or_default());
        Self { target, concurrency, cache_salt: cache_salt.unwrap_or_else(new) }
    }

    /// After each length, `on_group` gets the record so far and the group that was added to it.
    pub fn record(
        &self,
        options: &RecordOptions,
        mut on_group: impl FnMut(&Record, &Group) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (target, probes) = (&self.target, options.probes);
        let ruler = target.ruler(options.lengths.iter().copied().max().unwrap_or_default())?;
        let mut record =
            Record::new(target.model.clone(), target.route, options.output_tokens, TOP_LOGPROBS);
        let mut random = Rng::with_seed(options.seed);
        for (at, &length) in options.lengths.iter().enumerate() {
            let haystack = |index: u32| {
                let tokens = length - SPREAD_TOKENS.min(length / 2) * index / probes;
                let depth = (f64::from(index) + 0.5) / f64::from(probes);
                Haystack::new(&mut random, ruler.words(tokens), depth)
            };
            let haystacks: Vec<_> = (0..probes).map(haystack).collect();
            let texts: Vec<_> = haystacks.iter().map(|haystack| haystack.prompt.as_str()).collect();
            let replies = (self.ask(&record, &texts))
                .with_context(|| format!("the prompts of {length} tokens were not recorded"))?;
            ensure!(replies.iter().all(has_logprobs), "the server gave a reply without logprobs");
            let probe = |(Haystack { prompt, answer }, reply)| Probe { prompt, answer, reply };
            let probes = haystacks.into_iter().zip(replies).map(probe).collect();
            record.groups.push(Group { length, probes });
            on_group(&record, &record.groups[at])?;
        }
        Ok(())
    }

    /// Two verdicts for each length, cold and then cached. Its prompts are sent when one is taken.
    /// `tolerance` is in nats.
    pub fn replay(
        &self,
        record: &Record,
        tolerance: f64,
    ) -> impl Iterator<Item = anyhow::Result<Verdict>> {
        // All are sent once before any is sent again, so that a hit finds a slot that others have used.
        let passes = record.groups.iter().flat_map(|group| [(group, "cold"), (group, "cached")]);
        passes.map(move |(group, pass)| {
            let prompts: Vec<_> = group.probes.iter().map(|probe| probe.prompt.as_str()).collect();
            let replies = (self.ask(record, &prompts))
                .with_context(|| format!("a prompt of {} tokens failed", group.length))?;
            Ok(Verdict::of(group, pass, &replies, tolerance))
        })
    }

    /// `passed` is false until a replay has ended.
    pub fn report(&self, tolerance: f64, passed: bool, verdicts: &[Verdict]) -> Value {
        self.target.report(json!({"tolerance": tolerance, "passed": passed, "verdicts": verdicts}))
    }

    /// The greedy reply to each prompt.
    fn ask(&self, record: &Record, prompts: &[&str]) -> anyhow::Result<Vec<Reply>> {
        let Self { target, concurrency, cache_salt } = self;
        let fields =
            json!({"max_tokens": record.output_tokens, "temperature": 0, "cache_salt": cache_salt});
        let fields = target.with_logprobs(fields, record.top_logprobs);
        let ask = |at: usize| target.ask(prompts[at], fields.clone());
        in_parallel(prompts.len(), *concurrency, ask)?.into_iter().collect()
    }
}
