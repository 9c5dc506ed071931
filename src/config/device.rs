//! The backend, and how a model is loaded onto it.

use super::{field::section, value::choice};
use crate::backend::{self, AllReduceMode};

section! {
    /// The backend and its kernels.
    pub struct DeviceConfig {
        /// Where the model runs; auto is CUDA if a supported NVIDIA GPU is visible, else a GPU through
        /// wgpu, else the CPU
        #[setting(value = "NAME")]
        backend: Backend = Backend::Auto,

        /// The first NVIDIA GPU to use
        #[setting(value = "N")]
        base_gpu_id: u32 = 0,

        /// How NVIDIA GPUs do a decode step's all-reduce; auto takes whichever is faster here
        #[setting(value = "HOW")]
        all_reduce: AllReduce = AllReduce::Auto,

        /// When NVIDIA GPUs round the inputs of prefill's GEMMs to FP8; auto is in large steps on
        /// GPUs with block-scaled instructions, and never in deterministic mode
        #[setting(value = "WHEN")]
        fp8_prefill: Fp8Prefill = Fp8Prefill::Auto,

        /// Start each CUDA kernel only when the one before it has ended, which is slower
        disable_launch_overlap: bool = false,

        /// Make each token's bits independent of batching, chunking and cache hits
        enable_deterministic_inference: bool = false,
    }
}

section! {
    /// Loading and warm-up.
    pub struct LoadingConfig {
        /// dummy uses dummy weights, for benchmarks, and needs only a config and a tokenizer
        #[setting(value = "FORMAT", identity)]
        load_format: LoadFormat = LoadFormat::Auto,

        /// Do not run the largest prefill and decode steps before serving, as is done on CUDA
        skip_server_warmup: bool = false,

        /// Do not tune CUDA kernels at the first start on a kind of GPU; a stored tuning is still used
        #[setting(alias = "disable-flashinfer-autotune")]
        disable_autotune: bool = false,
    }
}

choice! {
    /// Where the model runs.
    pub enum Backend {
        /// The fastest of the others that can run here.
        Auto = "auto",
        /// NVIDIA GPUs of sm_80 or later.
        Cuda = "cuda",
        /// Any GPU with Vulkan, Metal or DirectX 12.
        Wgpu = "wgpu" | "wgsl",
        /// The CPU.
        Cpu = "cpu",
    }
}

choice! {
    /// How NVIDIA GPUs do a small all-reduce.
    pub enum AllReduce {
        /// Whichever is faster on this host, for each size.
        Auto = "auto",
        /// By writes from GPU to GPU. It is an error if they do not work.
        Peer = "peer",
        /// Through NCCL.
        Nccl = "nccl",
    }
}

choice! {
    /// When NVIDIA GPUs round the inputs of prefill's GEMMs to FP8.
    pub enum Fp8Prefill {
        /// In large steps, on GPUs with block-scaled instructions.
        Auto = "auto",
        /// On any GPU, however slow, to see what it does to a model.
        Always = "always",
        /// The inputs stay in bf16.
        Never = "never",
    }
}

choice! {
    /// Where the weights come from.
    pub enum LoadFormat {
        /// The checkpoint's safetensors files.
        Auto = "auto" | "safetensors",
        /// They are generated, for benchmarks.
        Dummy = "dummy",
    }
}

impl DeviceConfig {
    pub(crate) fn options(&self) -> backend::Options {
        backend::Options {
            deterministic: self.enable_deterministic_inference,
            all_reduce: match self.all_reduce {
                AllReduce::Auto => AllReduceMode::Auto,
                AllReduce::Peer => AllReduceMode::Peer,
                AllReduce::Nccl => AllReduceMode::Nccl,
            },
            serial_launches: self.disable_launch_overlap,
            fp8_prefill: match self.fp8_prefill {
                Fp8Prefill::Auto => backend::Fp8Prefill::Auto,
                Fp8Prefill::Always => backend::Fp8Prefill::Always,
                Fp8Prefill::Never => backend::Fp8Prefill::Never,
            },
        }
    }
}
