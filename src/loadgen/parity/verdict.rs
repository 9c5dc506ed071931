//! Compares one pass over the probes of one length with the record.

use std::fmt;

use serde::Serialize;

use super::record::Group;
use crate::loadgen::{
    mean,
    target::{Position, Reply},
};

/// One probe may be this many tolerances away. A stale window spoils only the probes that end soon
/// after a page boundary, so the mean alone could hide it.
const WORST_TOLERANCES: f64 = 3.0;
/// One probe in this many may lose its number, as a near tie can.
const PROBES_PER_LOSS: usize = 8;
/// Stands for infinity, which JSON lacks, when a reply ended at once and the reference did not.
const NO_REPLY_DISTANCE: f64 = 100.0;

#[derive(Serialize)]
pub struct Verdict {
    pub length: u32,
    pub pass: &'static str,
    pub probes: usize,
    /// The share of the prompts' tokens that the server says it had cached.
    pub cached_share: f64,
    pub mean_distance: f64,
    pub worst_distance: f64,
    pub recalled: usize,
    pub recalled_by_reference: usize,
    /// Empty if it has passed.
    pub faults: Vec<String>,
}

impl Verdict {
    /// The line above the rows that verdicts display as.
    pub const HEADING: &str =
        "  tokens  pass    cached  distance   worst  recalled  before  result";

    /// There is one reply for each of the group's probes.
    pub fn of(group: &Group, pass: &'static str, replies: &[Reply], tolerance: f64) -> Self {
        let pairs = || group.probes.iter().zip(replies);
        let distances: Vec<_> =
            pairs().map(|(probe, reply)| distance(&probe.reply, reply)).collect();
        let cached_share = |reply: &Reply| {
            reply.usage.cached_tokens as f64 / reply.usage.prompt_tokens.max(1) as f64
        };
        let mut verdict = Self {
            length: group.length,
            pass,
            probes: replies.len(),
            cached_share: mean(replies.iter().map(cached_share)).unwrap_or(0.0),
            mean_distance: mean(distances.iter().copied()).unwrap_or(0.0),
            worst_distance: distances.into_iter().fold(0.0, f64::max),
            recalled: pairs().filter(|(probe, reply)| probe.is_recalled_by(reply)).count(),
            recalled_by_reference: group.recalled(),
            faults: Vec::new(),
        };
        let mut counts = pairs().map(|(p, r)| (p.reply.usage.prompt_tokens, r.usage.prompt_tokens));
        if let Some((then, now)) = counts.find(|(then, now)| then != now) {
            verdict.faults.push(format!("a prompt of {then} tokens now has {now}"));
        }
        if verdict.mean_distance > tolerance
            || verdict.worst_distance > WORST_TOLERANCES * tolerance
        {
            verdict.faults.push("the logprobs differ".into());
        }
        if verdict.recalled + verdict.probes / PROBES_PER_LOSS < verdict.recalled_by_reference {
            verdict.faults.push("it recalls less".into());
        }
        verdict
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { length, pass, probes, mean_distance, worst_distance, faults, .. } = self;
        let cached = 100.0 * self.cached_share;
        let [now, before] =
            [self.recalled, self.recalled_by_reference].map(|count| format!("{count}/{probes}"));
        let result =
            if faults.is_empty() { "ok".into() } else { format!("FAILED: {}", faults.join("; ")) };
        write!(
            f,
            "{length:8}  {pass:6}  {cached:5.0}%  {mean_distance:8.4}  {worst_distance:6.3}  {now:>8}  {before:>6}  {result}"
        )
    }
}

/// The mean over the positions that have the same tokens before them, in nats. A difference of
/// rounding makes two greedy replies diverge at a near tie, where their logprobs are still close.
fn distance(reference: &Reply, reply: &Reply) -> f64 {
    let pairs = reference.positions.iter().zip(&reply.positions);
    let agreeing = pairs.clone().take_while(|(then, now)| then.token == now.token).count();
    let distances =
        pairs.take(agreeing + 1).map(|(then, now)| shift(then, now).max(shift(now, then)));
    mean(distances).unwrap_or(NO_REPLY_DISTANCE)
}

/// How far the logprobs of `from`'s likeliest tokens are in `to`, weighted by their probability.
fn shift(from: &Position, to: &Position) -> f64 {
    let least_listed = to.top.iter().map(|&(_, logprob)| logprob).fold(0.0, f64::min);
    let (mut sum, mut mass) = (0.0, f64::MIN_POSITIVE);
    for (token, logprob) in &from.top {
        // Tokens that are not whole characters can have the same text.
        let listed = to.top.iter().filter(|(other, _)| other == token);
        let nearest = listed.map(|(_, other)| (logprob - other).abs()).reduce(f64::min);
        // One that is not listed is at most as likely as the last that is.
        sum += logprob.exp() * nearest.unwrap_or((logprob - least_listed).max(0.0));
        mass += logprob.exp();
    }
    sum / mass
}

#[cfg(test)]
mod tests {
    use super::{super::record::Probe, *};

    /// Each position is its likeliest tokens with their probabilities.
    fn reply(positions: &[&[(&str, f64)]]) -> Reply {
        let position = |top: &&[(&str, f64)]| Position {
            token: top[0].0.into(),
            top: top.iter().map(|&(token, chance)| (token.into(), chance.ln())).collect(),
        };
        let positions: Vec<_> = positions.iter().map(position).collect();
        let text = positions.iter().map(|position| position.token.as_str()).collect();
        Reply { text, positions, ..Reply::default() }
    }

    fn faults(reference: &Reply, replies: &[Reply]) -> Vec<String> {
        let probe =
            |_| Probe { prompt: String::new(), answer: "7".into(), reply: reference.clone() };
        let group = Group { length: 100, probes: replies.iter().map(probe).collect() };
        Verdict::of(&group, "cold", replies, 0.1).faults
    }

    #[test]
    fn replies_that_part_at_a_near_tie_are_close_whatever_follows() {
        let then = reply(&[&[("a", 0.5), ("b", 0.49)], &[("c", 0.9), ("d", 0.1)]]);
        let now = reply(&[&[("b", 0.5), ("a", 0.49)], &[("e", 0.9), ("f", 0.1)]]);
        assert!((distance(&then, &now) - (0.5f64 / 0.49).ln()).abs() < 1e-9);
    }

    #[test]
    fn a_sure_token_that_leaves_the_list_is_as_far_as_the_end_of_that_list() {
        let (then, now) = (reply(&[&[("a", 1.0)]]), reply(&[&[("b", 0.5), ("c", 0.01)]]));
        assert!((distance(&then, &now) - 100f64.ln()).abs() < 1e-9);
    }

    #[test]
    fn one_spoilt_probe_among_many_fails_and_so_does_a_reply_without_tokens() {
        let (good, bad) = (reply(&[&[("a", 0.9)]]), reply(&[&[("a", 0.6)]]));
        let mut replies = vec![good.clone(); 16];
        assert!(faults(&good, &replies).is_empty());
        replies[3] = bad;
        assert_eq!(faults(&good, &replies), ["the logprobs differ"]);
        assert_eq!(faults(&good, &[Reply::default()]), ["the logprobs differ"]);
    }

    #[test]
    fn lost_numbers_and_another_tokenizer_fail_though_the_logprobs_are_close() {
        let (right, wrong) =
            (reply(&[&[("7", 0.5), ("8", 0.49)]]), reply(&[&[("8", 0.5), ("7", 0.49)]]));
        let mut replies = vec![right.clone(); 8];
        replies[0] = wrong.clone();
        assert!(faults(&right, &replies).is_empty());
        replies[1] = wrong;
        replies[2].usage.prompt_tokens = 3;
        assert_eq!(faults(&right, &replies), ["a prompt of 0 tokens now has 3", "it recalls less"]);
    }
}
