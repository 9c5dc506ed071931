//! The flags that shape a worker's model and memory, and the start of its executor.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};

use super::backends::BackendFlags;
use super::speculation::SpeculationFlags;
use super::values::{share, tokens};
use crate::backend::Device;
use crate::executor::Executor;
use crate::hub::Needs;
use crate::model::{Checkpoint, Config, Quantization, Source};
use crate::ops::{Dtype, Encoding};
use crate::progress;
use crate::runner::{Ranks, RunnerBuilder, Settings, warm_up};
use crate::worker::memory;

/// Without a terminal, loading logs a line each time this many more bytes are on the devices.
const LOG_EVERY_BYTES: u64 = 8 << 30;
/// The page cache that reading ahead may use, or a quarter of the available memory if that is less.
const READ_AHEAD_BYTES: u64 = 8 << 30;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Device and memory")]
pub struct DeviceFlags {
    #[command(flatten)]
    pub backend: BackendFlags,

    /// dummy makes up the weights, for benchmarks, and needs only a config and a tokenizer
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    load_format: LoadFormat,

    /// Do not run the largest prefill and decode steps before serving, as is done on CUDA
    #[arg(long)]
    skip_server_warmup: bool,

    /// Do not tune CUDA kernels at the first start on a kind of GPU; a stored tuning is still used
    #[arg(long, alias = "disable-flashinfer-autotune")]
    disable_autotune: bool,

    #[command(flatten)]
    pub memory: MemoryFlags,
}

/// The flags that decide what a device holds.
#[derive(Args, Clone, Debug)]
pub struct MemoryFlags {
    /// The precision of activations; float32 rounds nothing, the cache included (CPU and wgpu only)
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    dtype: Precision,

    /// Cast 16-bit weights as they load: fp8 to block FP8, and mxfp4 the same but with the routed
    /// experts in FP4. Weights that are quantized already stay as they are
    #[arg(long, value_name = "FORMAT")]
    quantization: Option<Cast>,

    /// How keys and values are cached; auto is fp8_e4m3 for DeepSeek-V4 and bf16 for other models
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    kv_cache_dtype: KvDtype,

    /// How DeepSeek-V4's index keys are cached; auto is bf16
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    index_key_dtype: IndexKeyDtype,

    /// Make --index-key-dtype auto mean fp4, as this flag does in SGLang
    #[arg(long)]
    enable_deepseek_v4_fp4_indexer: bool,

    /// How many devices share each layer
    #[arg(long, visible_alias = "tp", alias = "tensor-parallel-size", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=8))]
    pub tp_size: u32,

    /// The limit on a request's prompt plus output [default: the model's, or what the pool holds]
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<u32>)]
    context_length: Option<u32>,

    /// The share of an NVIDIA GPU's memory for weights and sequence state
    #[arg(long, value_name = "SHARE", default_value_t = 0.83, value_parser = share)]
    mem_fraction_static: f64,

    /// The KV pool's size [default: what --mem-fraction-static leaves on CUDA, else 2 GiB's worth]
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<u64>)]
    max_total_tokens: Option<u64>,

    /// The most requests in a step [default: 256 on CUDA, else 64]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    max_running_requests: Option<u32>,

    /// The most tokens in a step, at least one for each running request; -1 is the default
    /// [default: 8192 on CUDA, else 512]
    #[arg(long, value_name = "TOKENS", allow_negative_numbers = true, value_parser = value_parser!(i32).range(-1..=65_536))]
    chunked_prefill_size: Option<i32>,

    /// Tokens in a page, the unit of prefix reuse [default: 256 for DeepSeek-V4, else 16]
    #[arg(long, value_name = "TOKENS")]
    page_size: Option<u32>,

    #[command(flatten)]
    pub speculation: SpeculationFlags,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LoadFormat {
    #[value(alias = "safetensors")]
    Auto,
    Dummy,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Precision {
    #[value(aliases = ["bfloat16", "bf16"])]
    Auto,
    #[value(aliases = ["float", "fp32", "f32"])]
    Float32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Cast {
    Fp8,
    Mxfp4,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum KvDtype {
    Auto,
    #[value(name = "fp8_e4m3", alias = "fp8")]
    Fp8,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp32", "f32"])]
    Float32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum IndexKeyDtype {
    Auto,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "fp8_e4m3")]
    Fp8,
    #[value(alias = "mxfp4")]
    Fp4,
    #[value(aliases = ["fp32", "f32"])]
    Float32,
}

impl DeviceFlags {
    /// The files of a checkpoint that a worker with these flags reads.
    pub fn needs(&self) -> Needs {
        match self.load_format {
            LoadFormat::Auto => Needs::Weights,
            LoadFormat::Dummy => Needs::Text,
        }
    }

    pub fn is_float32(&self) -> bool {
        self.memory.dtype == Precision::Float32
    }

    /// The name of the backend that [`start`] would use.
    pub fn choose_backend(&self) -> Result<&'static str> {
        self.backend.name(self.is_float32())
    }

    /// Checks and sizes a worker on these devices, which may be stand-ins.
    pub fn draw(
        &self,
        config: &Config,
        source: &Source,
        devices: Vec<Device>,
    ) -> Result<Vec<RunnerBuilder>> {
        let (settings, caps) = (self.memory.settings(config)?, devices[0].caps());
        ensure!(
            caps.activation == Dtype::F32
                || ![settings.kv, settings.index_keys].contains(&Encoding::F32),
            "a float32 cache needs --backend wgpu or cpu, not {}",
            caps.backend
        );
        let settings = self.memory.speculation.with_default(settings, config, source, caps)?;
        RunnerBuilder::for_devices(config, source, &settings, devices)
    }
}

impl MemoryFlags {
    pub fn settings(&self, config: &Config) -> Result<Settings> {
        let usual = |narrow| if self.dtype == Precision::Float32 { Encoding::F32 } else { narrow };
        let kv = match self.kv_cache_dtype {
            KvDtype::Auto => usual(config.spec.default_kv()),
            KvDtype::Fp8 => Encoding::Fp8,
            KvDtype::Bf16 => Encoding::Bf16,
            KvDtype::Float32 => Encoding::F32,
        };
        ensure!(
            config.spec.kv_formats.contains(&kv),
            "--kv-cache-dtype {kv} is not supported for this model, whose default is {}",
            config.spec.default_kv()
        );
        let index_keys = match self.index_key_dtype {
            IndexKeyDtype::Auto if self.enable_deepseek_v4_fp4_indexer => Encoding::Fp4,
            IndexKeyDtype::Auto => usual(Encoding::Bf16),
            IndexKeyDtype::Bf16 => Encoding::Bf16,
            IndexKeyDtype::Fp8 => Encoding::Fp8,
            IndexKeyDtype::Fp4 => Encoding::Fp4,
            IndexKeyDtype::Float32 => Encoding::F32,
        };
        Ok(Settings {
            quantization: self.quantization.map(|cast| match cast {
                Cast::Fp8 => Quantization::Fp8,
                Cast::Mxfp4 => Quantization::Mxfp4,
            }),
            kv,
            index_keys,
            page_tokens: self.page_size,
            context_tokens: self.context_length,
            pool_tokens: self.max_total_tokens,
            memory_fraction: self.mem_fraction_static,
            slots: self.max_running_requests,
            step_rows: self.chunked_prefill_size.filter(|&rows| rows > 0).map(i32::unsigned_abs),
            speculation: self.speculation.speculation(config)?,
        })
    }
}

/// Loads the model in `dir` and returns its executor, warmed up.
pub fn start(flags: &DeviceFlags, dir: &Path) -> Result<Box<dyn Executor + Send>> {
    progress::begin("opening the checkpoint");
    let config = Config::read(dir)?;
    let source = match flags.load_format {
        LoadFormat::Auto => Source::Checkpoint(Checkpoint::open(dir)?),
        LoadFormat::Dummy => Source::Dummy,
    };
    progress::begin("opening the devices");
    let devices = flags.backend.open_worker(flags.memory.tp_size, flags.is_float32())?;
    // Elsewhere a large step runs nothing that a small one does not, and can take minutes.
    let has_own_memory = devices[0].caps().memory_bytes.is_some();
    progress::begin("loading the weights");
    let mut builders = flags.draw(&config, &source, devices)?;
    if !flags.disable_autotune {
        RunnerBuilder::enable_autotune(&mut builders);
    }

    let total = builders.iter().map(RunnerBuilder::upload_bytes).sum();
    let style = ProgressStyle::with_template("loading weights {wide_bar} {bytes}/{total_bytes}")?;
    let (bar, loaded) = (ProgressBar::new(total).with_style(style), AtomicU64::new(0));
    let report = |bytes| {
        progress::advance();
        let after = loaded.fetch_add(bytes, Ordering::Relaxed) + bytes;
        bar.inc(bytes);
        if after == total {
            bar.finish_and_clear();
            tracing::info!("preparing kernels");
            progress::begin("preparing the kernels");
        } else if bar.is_hidden() && after % LOG_EVERY_BYTES < bytes {
            tracing::info!("loaded {} of {} GiB of weights", after >> 30, total >> 30);
        }
    };
    let build = || Ranks::start(builders, &source, &report);
    let mut ranks = match &source {
        Source::Checkpoint(checkpoint) => checkpoint.read_ahead_of(read_ahead_bytes(), build),
        Source::Dummy => build(),
    }?;
    if has_own_memory && !flags.skip_server_warmup {
        tracing::info!("warming up with the largest steps");
        progress::begin("running the largest steps");
        warm_up::run_largest(&mut ranks).context("a warm-up step failed")?;
    }
    Ok(Box::new(ranks))
}

fn read_ahead_bytes() -> usize {
    let share = memory::available_bytes().map_or(READ_AHEAD_BYTES / 8, |bytes| bytes / 4);
    share.min(READ_AHEAD_BYTES).try_into().unwrap_or(usize::MAX)
}
