//! `weir bench needle`: whether a model repeats one number, by its depth and the prompt's length.

use std::io::{Write, stdout};

use anyhow::ensure;
use clap::{Args, value_parser};
use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use super::{
    in_parallel, mean,
    prose::Haystack,
    target::{Reply, Route, Target, TargetFlags},
};
use crate::cli::report::ReportFlags;

pub const EXAMPLES: &str = "\
Examples:
  weir bench needle http://127.0.0.1:30000 --lengths 2000,128000,500000
  weir bench needle --lengths 250,1000 --depths 0,50,100 --trials 1";

/// From nothing recalled to everything.
const SHADES: [&str; 5] = ["··", "░░", "▒▒", "▓▓", "██"];

#[derive(Args)]
pub struct NeedleFlags {
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    prompts: PromptFlags,

    /// Where the number stands, in percent of the prompt
    #[arg(long, value_name = "PERCENT,..", value_delimiter = ',', default_value = "0,25,50,75,100", value_parser = value_parser!(u32).range(..=100))]
    depths: Vec<u32>,

    /// Prompts for each length and depth
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=1000))]
    trials: u32,

    /// Requests at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=4096))]
    concurrency: u32,

    #[command(flatten)]
    report: ReportFlags,
}

/// The flags that shape haystacks and their answers.
#[derive(Args)]
pub struct PromptFlags {
    /// Whether to call /v1/completions or /v1/chat/completions
    #[arg(long, value_name = "ROUTE", default_value = "completions")]
    pub route: Route,

    /// Prompt lengths, which are met only roughly
    #[arg(long, value_name = "TOKENS,..", value_delimiter = ',', default_value = "2000,8000,32000,128000", value_parser = value_parser!(u32).range(64..=1 << 24))]
    pub lengths: Vec<u32>,

    /// The longest answer; raise it for a model that thinks first
    #[arg(long, value_name = "TOKENS", default_value_t = 24, value_parser = value_parser!(u32).range(1..))]
    pub output_tokens: u32,

    /// The seed of the text and the numbers
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

impl PromptFlags {
    pub fn longest(&self) -> u32 {
        self.lengths.iter().copied().max().unwrap_or_default()
    }
}

/// The trials of one length and depth.
#[derive(Serialize)]
struct Cell {
    length: u32,
    depth_percent: u32,
    /// The mean, as the server counted.
    prompt_tokens: Option<f64>,
    recalled: usize,
    /// The number that was hidden, and what came instead.
    misses: Vec<(String, String)>,
    errors: Vec<String>,
}

impl Cell {
    fn of(length: u32, depth_percent: u32, trials: Vec<(String, anyhow::Result<Reply>)>) -> Self {
        let replies = trials.iter().flat_map(|(_, reply)| reply);
        let prompt_tokens = mean(replies.map(|reply| reply.usage.prompt_tokens as f64));
        let (misses, errors) = Default::default();
        let mut cell = Self { length, depth_percent, prompt_tokens, recalled: 0, misses, errors };
        for (answer, reply) in trials {
            match reply {
                Ok(reply) if reply.text.contains(&answer) => cell.recalled += 1,
                Ok(reply) => cell.misses.push((answer, reply.text)),
                Err(why) => cell.errors.push(format!("{why:#}")),
            }
        }
        cell
    }

    fn draw(&self) -> String {
        let (recalled, trials) = (self.recalled, self.recalled + self.misses.len());
        let shade = match recalled {
            _ if !self.errors.is_empty() => return "error".into(),
            0 => 0,
            _ => 1 + (SHADES.len() - 2) * recalled / trials,
        };
        format!("{} {recalled}/{trials}", SHADES[shade])
    }
}

pub fn run(flags: &NeedleFlags) -> anyhow::Result<()> {
    let target = Target::connect(&flags.target, flags.prompts.route)?;
    let save = |cells: &[Cell]| {
        flags.report.save(&target.report(json!({"seed": flags.prompts.seed, "cells": cells})))
    };
    save(&[])?;
    let ruler = target.ruler(flags.prompts.longest())?;
    let (mut random, mut cells) = (Rng::with_seed(flags.prompts.seed), Vec::new());
    print_row("tokens \\ depth", flags.depths.iter().map(|depth| format!("{depth}%")))?;
    for &length in &flags.prompts.lengths {
        let row = sweep(flags, &target, (length, ruler.words(length)), &mut random)?;
        print_row(&length.to_string(), row.iter().map(Cell::draw))?;
        cells.extend(row);
        save(&cells)?;
    }
    let recalled: usize = cells.iter().map(|cell| cell.recalled).sum();
    writeln!(stdout(), "\nrecalled {recalled} of {}", cells.len() * flags.trials as usize)?;
    let errors: Vec<_> = cells.iter().flat_map(|cell| &cell.errors).collect();
    ensure!(errors.is_empty(), "{} requests failed; the first: {}", errors.len(), errors[0]);
    Ok(())
}

/// One cell for each depth, at a length in tokens and in words.
fn sweep(
    flags: &NeedleFlags,
    target: &Target,
    (length, words): (u32, usize),
    random: &mut Rng,
) -> anyhow::Result<Vec<Cell>> {
    let trials = flags.trials as usize;
    let seeds: Vec<_> = (0..flags.depths.len() * trials).map(|_| random.u64(..)).collect();
    let results = in_parallel(seeds.len(), flags.concurrency, |at| {
        let depth = f64::from(flags.depths[at / trials]) / 100.0;
        let haystack = Haystack::new(&mut Rng::with_seed(seeds[at]), words, depth);
        let fields = json!({"max_tokens": flags.prompts.output_tokens, "temperature": 0});
        (haystack.answer, target.ask(&haystack.prompt, fields))
    })?;
    let mut results = results.into_iter();
    let cell = |&depth| Cell::of(length, depth, results.by_ref().take(trials).collect());
    Ok(flags.depths.iter().map(cell).collect())
}

fn print_row(name: &str, cells: impl Iterator<Item = String>) -> std::io::Result<()> {
    let cells: String = cells.map(|cell| format!("{cell:>10}")).collect();
    writeln!(stdout(), "{name:>14}{cells}")
}
