//! The choice of a backend. No other part of the program names one.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use clap::{Args, ValueEnum};

use super::numa;
use crate::backend::wgpu::Adapters;
use crate::backend::{self, Device, Fp8Prefill, Options, Sums};
use crate::observe::record::Card;

static OPENED_CARDS: OnceLock<Vec<Card>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Choice {
    Auto,
    Cuda,
    #[value(alias = "wgsl")]
    Wgpu,
    Cpu,
}

#[derive(Args, Clone, Debug)]
pub struct BackendFlags {
    /// Where the model runs; auto is CUDA if it can run, else a GPU through wgpu, else the CPU
    #[arg(long, value_name = "NAME", default_value = "auto")]
    backend: Choice,

    /// The first NVIDIA card to use
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub base_gpu_id: u32,

    /// How NVIDIA cards make a decode step's sums over ranks; auto takes whichever is faster here
    #[arg(long, value_name = "HOW", default_value = "auto")]
    all_reduce: Sums,

    /// When NVIDIA cards round the inputs of prefill's products to FP8; auto is in large steps on
    /// cards with block-scaled instructions, and never in deterministic mode
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub fp8_prefill: Fp8Prefill,

    /// Start each CUDA kernel only when the one before it has ended, which is slower
    #[arg(long)]
    disable_launch_overlap: bool,

    /// Make each token's bits independent of batching, chunking and cache hits
    #[arg(long)]
    enable_deterministic_inference: bool,
}

impl BackendFlags {
    pub fn options(&self) -> Options {
        Options {
            deterministic: self.enable_deterministic_inference,
            sums: self.all_reduce,
            serial_launches: self.disable_launch_overlap,
            fp8_prefill: self.fp8_prefill,
        }
    }

    /// A device for each rank. `float32` asks for a backend whose activations are f32.
    pub fn open(&self, ranks: u32, float32: bool) -> Result<Vec<Device>> {
        self.open_near(&[], ranks, float32)
    }

    /// As `open`, and on CUDA it moves the whole process to the NUMA node of its cards.
    pub fn open_worker(&self, ranks: u32, float32: bool) -> Result<Vec<Device>> {
        let cards = match self.backend {
            Choice::Auto | Choice::Cuda => backend::cuda::describe(self.base_gpu_id, ranks).ok(),
            Choice::Wgpu | Choice::Cpu => None,
        };
        let bus_ids: Vec<_> = cards.into_iter().flatten().map(|card| card.bus_id).collect();
        self.open_near(&bus_ids, ranks, float32)
    }

    fn open_near(&self, bus_ids: &[String], ranks: u32, float32: bool) -> Result<Vec<Device>> {
        let options = self.options();
        let adapters =
            if self.backend == Choice::Auto { Adapters::Hardware } else { Adapters::Any };
        let (devices, passed_over) = first_that_opens(self.backend, |choice| match choice {
            Choice::Cuda if float32 => {
                Err(anyhow!("--dtype float32 runs on wgpu and the CPU only"))
            }
            Choice::Cuda => Ok(numa::open_near(bus_ids, || {
                backend::cuda::open(self.base_gpu_id, ranks, options)
            })?),
            Choice::Wgpu => Ok(pollster::block_on(backend::wgpu::open(ranks, options, adapters))?),
            Choice::Cpu | Choice::Auto => Ok(backend::cpu::open(ranks)?),
        })?;
        let caps = devices[0].caps();
        if caps.backend == "cuda" {
            let cards = backend::cuda::identify(self.base_gpu_id..self.base_gpu_id + ranks)?;
            let cards = cards.into_iter().map(|c| Card { uuid: c.uuid, pci: c.pci, name: c.name });
            _ = OPENED_CARDS.set(cards.collect());
        }
        let why = match self.backend {
            Choice::Auto => "the fastest that can run here",
            _ => "as --backend asks",
        };
        let card_is_idle = !passed_over.is_empty() && backend::cuda::cards() > 0;
        for reason in passed_over {
            match card_is_idle {
                true => tracing::warn!("{reason}"),
                false => tracing::info!("{reason}"),
            }
        }
        tracing::info!("using the {} backend on {}: {why}", caps.backend, caps.device);
        Ok(devices)
    }
}

/// The NVIDIA cards that this process has opened, in order of rank.
pub fn opened_cards() -> Vec<Card> {
    OPENED_CARDS.get().cloned().unwrap_or_default()
}

/// How many cards there are to divide between workers on the backend of this name.
pub fn cards(backend: &str) -> u32 {
    if backend == "cuda" { backend::cuda::cards() } else { 0 }
}

/// What the fastest allowed backend opened, and why each faster one did not.
fn first_that_opens<T>(
    choice: Choice,
    open: impl Fn(Choice) -> Result<T>,
) -> Result<(T, Vec<String>)> {
    let name = |choice: Choice| format!("{choice:?}").to_lowercase();
    if choice != Choice::Auto {
        return Ok((
            open(choice).with_context(|| format!("--backend {}", name(choice)))?,
            Vec::new(),
        ));
    }
    let mut passed_over = Vec::new();
    for choice in [Choice::Cuda, Choice::Wgpu] {
        match open(choice) {
            Ok(opened) => return Ok((opened, passed_over)),
            Err(error) => passed_over.push(format!("not using {}: {error:#}", name(choice))),
        }
    }
    Ok((open(Choice::Cpu)?, passed_over))
}

#[cfg(test)]
mod tests {
    use super::Choice::{Auto, Cpu, Cuda, Wgpu};
    use super::*;

    fn choose(choice: Choice, working: &[Choice]) -> Result<(Choice, Vec<String>)> {
        first_that_opens(choice, |choice| {
            working.contains(&choice).then_some(choice).context("no driver")
        })
    }

    #[test]
    fn auto_takes_the_fastest_backend_that_opens_and_says_why_not_the_others() {
        assert_eq!(choose(Auto, &[Cuda, Wgpu, Cpu]).unwrap(), (Cuda, vec![]));
        assert_eq!(
            choose(Auto, &[Wgpu, Cpu]).unwrap(),
            (Wgpu, vec!["not using cuda: no driver".into()])
        );
        assert_eq!(choose(Auto, &[Cpu]).unwrap().0, Cpu);
    }

    #[test]
    fn a_named_backend_never_falls_back() {
        assert_eq!(
            format!("{:#}", choose(Cuda, &[Wgpu, Cpu]).unwrap_err()),
            "--backend cuda: no driver"
        );
    }
}
