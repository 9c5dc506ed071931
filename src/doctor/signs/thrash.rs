//! Prefill that is mostly spent on prefixes which the cache has had and evicted.

use super::Sign;
use crate::{
    doctor::{
        cache::{Reuse, TokenTotals, Turn, larger_caches},
        case::{Case, Span, bounds, episodes},
        report::{Advice, Fault},
        words::{count, share},
    },
    telemetry::record::{Millis, SECOND},
};

/// Each miss is considered with the requests just before it.
const NEIGHBOURS: usize = 32;
const FEWEST_MISSES: usize = 4;
/// An agent can think, or run a tool, for this long between turns.
const GAP: Millis = 120 * SECOND;

fn misses<'a, 'b>(turns: &'a [(Millis, Turn<'b>)]) -> impl Iterator<Item = &'a Turn<'b>> {
    turns.iter().map(|(_, turn)| turn).filter(|turn| turn.missed_tokens > 0)
}

pub fn find(case: &Case, reuse: &Reuse) -> Vec<Sign> {
    let turns = &reuse.0;
    // Each with the arrival of the first miss among its neighbours.
    let thrashing =
        (0..turns.len()).filter(|&i| turns[i].1.missed_tokens > 0).filter_map(|index| {
            let recent = &turns[(index + 1).saturating_sub(NEIGHBOURS)..=index];
            let recent = &recent[recent.iter().position(|(_, turn)| turn.missed_tokens > 0)?..];
            let TokenTotals { prompt, cached, missed } = TokenTotals::of(recent);
            let is_most = 2 * missed >= prompt - cached && 5 * missed >= prompt;
            let first = misses(recent).map(|turn| turn.arrived_at).min()?;
            (is_most && misses(recent).count() >= FEWEST_MISSES).then_some((turns[index].0, first))
        });
    let thrashing: Vec<_> = thrashing.collect();
    let signs = episodes(&thrashing, GAP).filter_map(|episode| {
        let (start, end) = (episode[0].1, bounds(episode).1);
        Some(describe(reuse.between(start, end), start..=end)?.unless_quiet(case))
    });
    signs.collect()
}

fn describe(turns: &[(Millis, Turn)], when: Span) -> Option<Sign> {
    let TokenTotals { prompt, cached, missed } = TokenTotals::of(turns);
    let (first, best) = (misses(turns).next()?, larger_caches(turns).pop()?);
    let wasted = share(missed as f64, (prompt - cached) as f64);
    let summary =
        format!("{wasted} of prefill went to prefixes that had been cached, and evicted.");
    let (requests, all, hits) =
        (misses(turns).count(), turns.len(), share(cached as f64, prompt as f64));
    let reason = format!(
        "with --enable-hierarchical-cache; about {} would have been cached instead of {hits}",
        share(best.hit_rate, 1.0)
    );
    Some(Sign {
        evidence: vec![
            format!(
                "{requests} of {all} requests came back for {} tokens that had gone.",
                count(missed)
            ),
            format!("{}.", first.describe_cache()),
        ],
        advice: vec![Advice::set("--hicache-size", best.hicache_size_gb, reason)],
        ..Sign::new(Fault::CacheThrash, first.worker, when, summary)
    })
}

pub fn absence(reuse: &Reuse, span: &Span) -> Option<String> {
    let TokenTotals { prompt, cached, missed } =
        TokenTotals::of(reuse.between(*span.start(), *span.end()));
    let (computed, missed) = (count(prompt - cached), count(missed));
    (prompt > 0)
        .then(|| format!("of {computed} uncached prompt tokens, {missed} had been cached before"))
}
