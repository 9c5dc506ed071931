//! The flags for admission, the KV transfer, the prefix cache and the watchdog.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};

use super::values::{GIGABYTE, gigabytes, non_negative, seconds_or_inf};
use crate::{
    scheduler::{
        self, KvTransferConfig, Limits,
        prefix_cache::{CacheConfig, WritePolicy},
    },
    worker::{Config, HostSize},
};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Scheduling and cache")]
pub struct SchedulingFlags {
    /// The most requests that may wait for a slot or for memory; the excess gets 503
    #[arg(long, value_name = "N", default_value_t = Limits::USUAL.queued_requests)]
    max_queued_requests: usize,

    /// Refuse requests while more uncached prompt tokens than this wait to be computed
    #[arg(long, value_name = "TOKENS", default_value_t = Limits::USUAL.queued_tokens)]
    max_queued_tokens: u64,

    /// Refuse a request whose predicted wait is longer than this; inf never does
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds_or_inf)]
    max_queue_wait: Duration,

    /// The role that this worker reports to routers. Any worker can play both
    #[arg(long, value_name = "ROLE", default_value = "null")]
    disaggregation_mode: Role,

    /// Prefill a prompt here, even if a prefill worker is named, when no more than this many of its
    /// tokens are uncached
    #[arg(long, value_name = "TOKENS", default_value_t = 4096)]
    local_prefill_tokens: u32,

    /// Never reuse a prefix
    #[arg(long)]
    disable_radix_cache: bool,

    /// Keep prefixes in host memory as well as on the device
    #[arg(long, alias = "enable-hicache")]
    enable_hierarchical_cache: bool,

    /// The host cache's size for the whole worker, such as 300 or 1.5TB; 0 uses --hicache-ratio
    #[arg(long, value_name = "GB", default_value_t = 0.0, value_parser = gigabytes)]
    hicache_size: f64,

    /// The host cache's size as a multiple of the device's
    #[arg(long, value_name = "RATIO", default_value_t = 2.0, value_parser = non_negative)]
    hicache_ratio: f64,

    /// When a page is copied to the host: as soon as it is computed, once its conversation has come
    /// back, or shortly before the device evicts it
    #[arg(long, value_name = "POLICY", default_value = "write_through")]
    hicache_write_policy: Policy,

    /// Keep prefixes on disk too, where they outlive the process
    #[arg(long, value_name = "BACKEND")]
    hicache_storage_backend: Option<StorageBackend>,

    /// The disk cache's folder [default: weir/prefixes in the user's cache folder]
    #[arg(long, value_name = "DIR")]
    hicache_storage_dir: Option<PathBuf>,

    /// The disk cache's size [default: 4 times --hicache-size, or else 10]
    #[arg(long, value_name = "GB", value_parser = gigabytes)]
    hicache_storage_size: Option<f64>,

    /// Fail health checks while one step or copy has taken longer than this
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds_or_inf)]
    soft_watchdog_timeout: Duration,

    /// Exit when one step or copy has taken longer than this
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds_or_inf)]
    watchdog_timeout: Duration,

    /// Exit when loading or warm-up has made no progress for this long [default: 300, or
    /// --watchdog-timeout if that is longer]
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_inf)]
    startup_watchdog_timeout: Option<Duration>,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum Role {
    Null,
    Prefill,
    Decode,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum Policy {
    #[value(name = "write_through")]
    Through,
    #[value(name = "write_through_selective")]
    Selective,
    #[value(name = "write_back")]
    Back,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum StorageBackend {
    File,
}

impl SchedulingFlags {
    pub fn role(&self) -> &'static str {
        match self.disaggregation_mode {
            Role::Null => "regular",
            Role::Prefill => "prefill",
            Role::Decode => "decode",
        }
    }

    /// A short limit for steps must not end a start that is compiling a kernel.
    pub fn startup_timeout(&self) -> Duration {
        self.startup_watchdog_timeout.unwrap_or(self.watchdog_timeout.max(Duration::from_secs(300)))
    }

    pub fn is_prefill(&self) -> bool {
        matches!(self.disaggregation_mode, Role::Prefill)
    }

    pub fn config(&self) -> anyhow::Result<Config> {
        self.check_tiers()?;
        let limits = Limits {
            queued_requests: self.max_queued_requests,
            queued_tokens: self.max_queued_tokens,
            queue_wait: self.max_queue_wait,
        };
        let host_size = match self.hicache_size {
            0.0 => HostSize::TimesDevice(self.hicache_ratio),
            size => HostSize::Bytes((size * GIGABYTE) as u64),
        };
        let storage_dir = self.hicache_storage_backend.map(|_| self.storage_dir()).transpose()?;
        let cache = CacheConfig {
            disabled: self.disable_radix_cache,
            write_policy: match self.hicache_write_policy {
                Policy::Through => WritePolicy::Through,
                Policy::Selective => WritePolicy::Selective,
                Policy::Back => WritePolicy::Back,
            },
            disk_bytes: storage_dir.as_ref().map_or(0, |_| self.storage_bytes()),
            ..CacheConfig::default()
        };
        let kv_transfer = KvTransferConfig {
            local_prefill_tokens: self.local_prefill_tokens,
            peer_timeout: self.soft_watchdog_timeout,
            remote_prefill_timeout: self.watchdog_timeout,
        };
        Ok(Config {
            scheduler: scheduler::Config {
                limits,
                cache,
                kv_transfer,
                ..scheduler::Config::default()
            },
            host_size: self.enable_hierarchical_cache.then_some(host_size),
            storage_dir,
            stuck_after: self.soft_watchdog_timeout,
            fail_after: self.watchdog_timeout,
        })
    }

    /// A flag for a tier that is off is a mistake, and would otherwise show only as misses.
    fn check_tiers(&self) -> anyhow::Result<()> {
        let (host, disk) = (self.enable_hierarchical_cache, self.hicache_storage_backend.is_some());
        ensure!(
            !(host && self.disable_radix_cache),
            "--enable-hierarchical-cache and --disable-radix-cache exclude each other"
        );
        ensure!(
            host || self.hicache_size == 0.0,
            "--hicache-size needs --enable-hierarchical-cache"
        );
        ensure!(host || !disk, "--hicache-storage-backend needs --enable-hierarchical-cache");
        ensure!(
            disk || (self.hicache_storage_dir.is_none() && self.hicache_storage_size.is_none()),
            "--hicache-storage-dir and --hicache-storage-size need --hicache-storage-backend file"
        );
        ensure!(self.storage_bytes() > 0, "--hicache-storage-size must be above 0");
        Ok(())
    }

    fn storage_bytes(&self) -> u64 {
        let default = if self.hicache_size > 0.0 { 4.0 * self.hicache_size } else { 10.0 };
        (self.hicache_storage_size.unwrap_or(default) * GIGABYTE) as u64
    }

    fn storage_dir(&self) -> anyhow::Result<PathBuf> {
        let dir = self
            .hicache_storage_dir
            .clone()
            .or_else(|| Some(crate::folders::cache()?.join("prefixes")));
        dir.context("there is no home folder: give --hicache-storage-dir")
    }

    /// Finds an unwritable disk cache before the model is loaded, which can take minutes.
    pub fn probe_storage(&self) -> anyhow::Result<()> {
        let Some(dir) = self.config()?.storage_dir else { return Ok(()) };
        let dir = std::path::absolute(dir)?;
        let probe = dir.ancestors().find(|dir| dir.exists()).map(tempfile::tempfile_in);
        probe.transpose().map(drop).with_context(|| {
            format!("cannot keep the disk cache in {} (see --hicache-storage-dir)", dir.display())
        })
    }
}
