//! The choice of a backend. No other part of the program names one.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Args, ValueEnum};

use super::{numa, peer_probe, visible_gpus};
use crate::backend::wgpu::Adapters;
use crate::backend::{self, AllReduceMode, Caps, Device, Fp8Prefill, Options, tally};
use crate::telemetry::record::Gpu;

static OPENED_GPUS: OnceLock<Vec<Gpu>> = OnceLock::new();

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
    /// Where the model runs; auto is CUDA if a supported NVIDIA GPU is visible, else a GPU through
    /// wgpu, else the CPU
    #[arg(long, value_name = "NAME", default_value = "auto")]
    backend: Choice,

    /// The first NVIDIA GPU to use
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub base_gpu_id: u32,

    /// How NVIDIA GPUs make a decode step's sums over ranks; auto takes whichever is faster here
    #[arg(long, value_name = "HOW", default_value = "auto")]
    all_reduce: AllReduceMode,

    /// When NVIDIA GPUs round the inputs of prefill's products to FP8; auto is in large steps on
    /// GPUs with block-scaled instructions, and never in deterministic mode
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
            all_reduce: self.all_reduce,
            serial_launches: self.disable_launch_overlap,
            fp8_prefill: self.fp8_prefill,
        }
    }

    /// A device for each rank. `float32` asks for a backend whose activations are f32.
    pub fn open(&self, ranks: u32, float32: bool) -> Result<Vec<Device>> {
        self.open_near(&[], ranks, float32)
    }

    /// As `open`, and on CUDA it moves the whole process to the NUMA node of its GPUs.
    pub fn open_worker(&self, ranks: u32, float32: bool) -> Result<Vec<Device>> {
        let gpus = match self.backend {
            Choice::Auto | Choice::Cuda => backend::cuda::describe(self.base_gpu_id, ranks).ok(),
            Choice::Wgpu | Choice::Cpu => None,
        };
        let bus_ids: Vec<_> = gpus.into_iter().flatten().map(|gpu| gpu.bus_id).collect();
        self.open_near(&bus_ids, ranks, float32)
    }

    /// Sets NCCL up for `ranks` GPUs, or for all. Call it before any thread starts or CUDA is used.
    pub fn configure_nccl(&self, ranks: Option<u32>, float32: bool) {
        if matches!(self.backend, Choice::Auto | Choice::Cuda) && !float32 {
            peer_probe::configure_nccl(self.base_gpu_id, ranks);
        }
    }

    /// Devices like those of [`open`](Self::open) that only count memory. It fails where that would
    /// for want of a GPU or a library, but holds no GPU and logs nothing.
    pub fn stand_ins(&self, ranks: u32, float32: bool) -> Result<Vec<Device>> {
        Ok(self.choose_stand_ins(ranks, float32)?.0)
    }

    /// The name of the backend that `open` would use. It logs the choice, and its reasons.
    pub fn name(&self, float32: bool) -> Result<&'static str> {
        let (devices, passed_over) = self.choose_stand_ins(1, float32)?;
        self.log_choice(devices[0].caps(), passed_over);
        Ok(devices[0].caps().backend)
    }

    fn choose_stand_ins(&self, ranks: u32, float32: bool) -> Result<(Vec<Device>, Vec<String>)> {
        self.choose(float32, |choice| match choice {
            Choice::Cuda => {
                let gpus = backend::cuda::inspect(self.base_gpu_id, ranks)?;
                Ok(gpus.iter().map(|gpu| tally::open(&gpu.kind(), gpu.memory_bytes)).collect())
            }
            _ => {
                let caps = self.open_portable(choice, 1)?[0].caps().clone();
                Ok((0..ranks).map(|_| tally::with_caps(caps.clone())).collect())
            }
        })
    }

    fn choose<T>(
        &self,
        float32: bool,
        open: impl Fn(Choice) -> Result<T>,
    ) -> Result<(T, Vec<String>)> {
        // Whoever asks for float32 has asked for another backend than CUDA.
        let must_be_cuda = || !float32 && visible_gpus::has_supported_gpu();
        first_that_opens(self.backend, must_be_cuda, |choice| match choice {
            Choice::Cuda if float32 => {
                Err(anyhow!("--dtype float32 runs on wgpu and the CPU only"))
            }
            _ => open(choice),
        })
    }

    /// Opens wgpu or the CPU.
    fn open_portable(&self, choice: Choice, ranks: u32) -> Result<Vec<Device>> {
        let adapters =
            if self.backend == Choice::Auto { Adapters::Hardware } else { Adapters::Any };
        Ok(match choice {
            Choice::Wgpu => {
                pollster::block_on(backend::wgpu::open(ranks, self.options(), adapters))?
            }
            _ => backend::cpu::open(ranks)?,
        })
    }

    fn open_near(&self, bus_ids: &[String], ranks: u32, float32: bool) -> Result<Vec<Device>> {
        let (devices, passed_over) = self.choose(float32, |choice| match choice {
            Choice::Cuda => Ok(numa::open_near(bus_ids, || {
                backend::cuda::open(self.base_gpu_id, ranks, self.options())
            })?),
            _ => self.open_portable(choice, ranks),
        })?;
        let caps = devices[0].caps();
        if caps.backend == "cuda" {
            let gpus = backend::cuda::identify(self.base_gpu_id..self.base_gpu_id + ranks)?;
            let gpus = gpus.into_iter().map(|c| Gpu { uuid: c.uuid, pci: c.pci, name: c.name });
            _ = OPENED_GPUS.set(gpus.collect());
        }
        self.log_choice(caps, passed_over);
        Ok(devices)
    }

    fn log_choice(&self, caps: &Caps, passed_over: Vec<String>) {
        let why = match self.backend {
            Choice::Auto => "the fastest that can run here",
            _ => "as --backend asks",
        };
        let gpu_is_idle = !passed_over.is_empty() && backend::cuda::gpus() > 0;
        for reason in passed_over {
            match gpu_is_idle {
                true => tracing::warn!("{reason}"),
                false => tracing::info!("{reason}"),
            }
        }
        tracing::info!("using the {} backend on {}: {why}", caps.backend, caps.device);
    }
}

/// The NVIDIA GPUs that this process has opened, in order of rank.
pub fn opened_gpus() -> Vec<Gpu> {
    OPENED_GPUS.get().cloned().unwrap_or_default()
}

/// How many GPUs there are to divide between workers on the backend of this name.
pub fn gpus(backend: &str) -> u32 {
    if backend == "cuda" { backend::cuda::gpus() } else { 0 }
}

/// What the fastest allowed backend opened, and why each faster one did not. A model that was
/// meant for NVIDIA GPUs would crawl anywhere else, so `must_be_cuda` makes their failure final.
fn first_that_opens<T>(
    choice: Choice,
    must_be_cuda: impl Fn() -> bool,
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
            Err(error) if choice == Choice::Cuda && must_be_cuda() => bail!(
                "an NVIDIA GPU is visible, but CUDA cannot start: {error:#}. To run without CUDA, \
                 pass --backend wgpu or --backend cpu"
            ),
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
        first_that_opens(
            choice,
            || false,
            |choice| working.contains(&choice).then_some(choice).context("no driver"),
        )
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
