//! Timing a program's launches on the card itself, and choosing variants by that.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pollster::block_on;

use super::Rank;
use crate::backend::cuda::args::{Pointer, args};
use crate::backend::cuda::driver::Memory;
use crate::backend::cuda::kernel::{Kernel, Launch};
use crate::backend::cuda::lower::Plan;
use crate::backend::cuda::tuning::Tuning;
use crate::backend::{Queue, Result, Timed, Trial};
use crate::ops::Op;

/// A program is run until this has passed, and each launch's median is taken.
const MIN_TIME: Duration = Duration::from_millis(40);
/// A variant must be this much faster than the default, so that noise changes nothing.
const MIN_GAIN: f64 = 0.02;

impl Rank {
    /// Launches overlap, so one's time is from the end of the one before it to its own end.
    pub(super) fn time_launches(&mut self, plan: &Plan) -> Result<Vec<Timed>> {
        let count = plan.launches().count();
        let ends = Memory::new(&self.context, 8 * (count as u64 + 1))?;
        let graph = self.capture(plan, Some(ends.address() + 8))?;
        let (mut samples, started) = (vec![Vec::new(); count], Instant::now());
        self.stream(Queue::Compute)?.replay(&graph)?;
        // A small launch marks the start.
        let opening = peak_launch(0, 1);
        self.load([&opening])?;
        loop {
            let stream = self.stream(Queue::Compute)?;
            stream.zero(&ends)?;
            self.launch(stream, &opening, ends.address())?;
            stream.replay(&graph)?;
            let bytes = block_on(self.queue(Queue::Compute)?.read(ends.address(), ends.bytes)?)?;
            let times: Vec<u64> = bytemuck::pod_collect_to_vec(&bytes);
            let mut latest = times[0];
            for (samples, &end) in samples.iter_mut().zip(&times[1..]) {
                samples.push(end.saturating_sub(latest));
                latest = latest.max(end);
            }
            if started.elapsed() >= MIN_TIME {
                break;
            }
        }
        let timed = |(launch, mut samples): (&Launch, Vec<u64>)| {
            samples.sort_unstable();
            let seconds = samples[samples.len() / 2] as f64 / 1e9;
            Timed { op: launch.op, kernel: launch.kernel.name, seconds }
        };
        Ok(plan.launches().zip(samples).map(timed).collect())
    }

    /// Round `i` runs the whole program with every site's variant `i`, so that each is timed
    /// between its real neighbours. The winners are kept if together they beat the defaults.
    pub(super) fn try_variants(&mut self, ops: &[Op]) -> Result<Vec<Trial>> {
        let (target, untuned) = (self.target, Plan::new(ops, self.target, &Tuning::default())?);
        let sites: BTreeMap<_, _> =
            untuned.choices.values().map(|c| (c.site.clone(), &c.variants)).collect();
        let of_round = |round: usize| {
            let chosen = sites
                .iter()
                .filter_map(|(site, all)| Some((site.clone(), all.get(round)?.clone())));
            let tuning = Tuning(chosen.collect());
            Ok((Plan::new(ops, target, &tuning)?, tuning))
        };
        let rounds = sites.values().map(|variants| variants.len()).max().unwrap_or(0);
        let rounds: Vec<_> = (0..rounds).map(of_round).collect::<Result<_>>()?;
        self.load(rounds.iter().flat_map(|(plan, _)| plan.launches()))?;

        let mut trials: BTreeMap<String, Vec<Trial>> = BTreeMap::new();
        for (plan, tuning) in &rounds {
            let times = self.time_launches(plan)?;
            for (site, variant) in &tuning.0 {
                let here =
                    |timed: &&Timed| plan.choices.get(&timed.op).is_some_and(|c| c.site == *site);
                let launches = times.iter().filter(here).cloned().collect();
                let trial =
                    Trial { site: site.clone(), variant: variant.clone(), launches, kept: false };
                trials.entry(site.clone()).or_default().push(trial);
            }
        }

        let mut tuning = self.tuning.clone();
        tuning.0.retain(|site, _| !sites.contains_key(site));
        let mut tuned = tuning.clone();
        for all in trials.values() {
            let best = all.iter().min_by(|a, b| a.seconds().total_cmp(&b.seconds()));
            let better = best.filter(|best| best.seconds() < (1.0 - MIN_GAIN) * all[0].seconds());
            tuned.0.extend(better.map(|trial| (trial.site.clone(), trial.variant.clone())));
        }
        let mut total = |plan: &Plan| -> Result<f64> {
            Ok(self.time_launches(plan)?.iter().map(|timed| timed.seconds).sum())
        };
        if total(&Plan::new(ops, target, &tuned)?)? < total(&untuned)? {
            tuning = tuned;
        }
        tuning.save(&self.caps.device)?;
        for (site, all) in &mut trials {
            let kept = all.iter().position(|trial| tuning.0.get(site) == Some(&trial.variant));
            all[kept.unwrap_or(0)].kept = true;
        }
        self.tuning = tuning;
        Ok(trials.into_values().flatten().collect())
    }

    /// The floating-point operations a second of `mma.sync`, when it has nothing to wait for.
    pub(super) fn time_arithmetic(&mut self) -> Result<f64> {
        /// Those of one warp in one of `cuda/peak.cu`'s rounds.
        const ROUND_FLOPS: f64 = 16.0 * 4096.0;
        let blocks = 2 * self.target.processors;
        self.load([&peak_launch(0, blocks)])?;
        let mut rounds = 1;
        loop {
            let (launch, stream) = (peak_launch(rounds, blocks), self.stream(Queue::Compute)?);
            stream.drain()?;
            let started = Instant::now();
            self.launch(stream, &launch, 0)?;
            stream.drain()?;
            if started.elapsed() >= MIN_TIME {
                let warps = f64::from(blocks * launch.kernel.threads / 32);
                return Ok(
                    ROUND_FLOPS * warps * f64::from(rounds) / started.elapsed().as_secs_f64()
                );
            }
            rounds *= 4;
        }
    }
}

pub fn peak_launch(rounds: u32, blocks: u32) -> Launch {
    Kernel::new("peak", 128).launch([blocks, 1, 1], args![Pointer::Null, rounds])
}
