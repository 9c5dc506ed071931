//! SGLang's common flags and variables that Weir does not implement, so that a usual launch script
//! can be used as it is. Each is ignored with one line in the log, or refused if ignoring it would
//! change results or capacity. `docs/guide/configuration.md` lists them, and a test keeps it complete.

use anyhow::bail;
use clap::{Arg, ArgAction, Command};

use super::settings::{Setting, Settings};

struct Group {
    /// Separated by spaces. `a|b` are two spellings of a flag, and a final `=` means that it takes
    /// a value. What follows the `=` are the values that ask for nothing, which are never refused.
    flags: &'static str,
    verdict: Verdict,
    reason: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Unneeded,
    /// Ignored with a warning, since it has an effect in SGLang that it lacks here.
    Ignored,
    Refused,
}

const OF_THE_ROUTER: &str = "it is a flag of the router, not of a worker";

const GROUPS: &[Group] = &[
    Group {
        flags: "trust-remote-code",
        verdict: Verdict::Unneeded,
        reason: "Weir runs no code from a checkpoint",
    },
    Group {
        flags: "attention-backend= prefill-attention-backend= decode-attention-backend= \
                sampling-backend= grammar-backend= moe-runner-backend= moe-a2a-backend= \
                fp8-gemm-backend= fp4-gemm-backend= nsa-prefill-backend= nsa-decode-backend= \
                speculative-attention-mode= speculative-moe-runner-backend= \
                disable-custom-all-reduce \
                enable-flashinfer-allreduce-fusion disable-shared-experts-fusion \
                enable-torch-compile torch-compile-max-bs= enable-p2p-check enable-nccl-nvls \
                enable-symm-mem triton-attention-num-kv-splits=",
        verdict: Verdict::Unneeded,
        reason: "Weir chooses its own kernels",
    },
    Group {
        flags: "cuda-graph-max-bs-decode|cuda-graph-max-bs= cuda-graph-max-bs-prefill= \
                cuda-graph-bs|cuda-graph-bs-decode= disable-cuda-graph disable-decode-cuda-graph \
                disable-prefill-cuda-graph disable-piecewise-cuda-graph disable-cuda-graph-padding \
                disable-overlap-schedule",
        verdict: Verdict::Ignored,
        reason: "it would only cost speed",
    },
    Group {
        flags: "max-prefill-tokens= schedule-policy= schedule-conservativeness= \
                enable-priority-scheduling enable-mixed-chunk num-continuous-decode-steps= \
                num-reserved-decode-tokens= stream-interval=",
        verdict: Verdict::Unneeded,
        reason: "the scheduler honours `priority`, learns how long outputs are, and fills each step \
                 up to --chunked-prefill-size",
    },
    Group {
        flags: "swa-full-tokens-ratio= radix-eviction-policy= hicache-io-backend= \
                hicache-mem-layout= hicache-storage-prefetch-policy=",
        verdict: Verdict::Unneeded,
        reason: "the cache has one layout and one policy, and keeps windows outside the pool",
    },
    Group {
        flags: "enable-cache-report",
        verdict: Verdict::Unneeded,
        reason: "usage always has `cached_tokens`",
    },
    Group {
        flags: "enable-metrics enable-metrics-for-all-schedulers collect-tokens-histogram \
                log-requests log-requests-level= log-level-http= decode-log-interval= \
                show-time-cost enable-request-time-stats-logging",
        verdict: Verdict::Unneeded,
        reason: "/metrics is always on, and Weir logs one line for each request, never its text",
    },
    Group {
        flags: "tokenizer-mode= tokenizer-worker-num= sleep-on-idle nccl-port= \
                dist-init-addr= dist-timeout= model-loader-extra-config= \
                weight-loader-disable-mmap weight-loader-prefetch-checkpoints \
                weight-loader-prefetch-num-threads= numa-node=",
        verdict: Verdict::Unneeded,
        reason: "a worker is one process that loads and warms up by itself",
    },
    Group {
        flags: "random-seed=",
        verdict: Verdict::Ignored,
        reason: "only a request's own `seed` makes its samples repeat",
    },
    Group {
        flags: "load-balance-method=",
        verdict: Verdict::Unneeded,
        reason: "a worker has no data-parallel replicas to balance",
    },
    Group {
        flags: "disaggregation-transfer-backend= disaggregation-ib-device= \
                disaggregation-decode-allocation-policy= \
                disaggregation-decode-enable-radix-cache \
                disaggregation-decode-enable-offload-kvcache disaggregation-enable-kv-checksum",
        verdict: Verdict::Unneeded,
        reason: "it tunes SGLang's own transfer of state",
    },
    Group {
        flags: "pd-disaggregation prefill= decode= worker-urls= policy= prefill-policy= \
                decode-policy= prometheus-port= prometheus-host= cache-threshold= \
                balance-abs-threshold= balance-rel-threshold= max-concurrent-requests=-1 \
                queue-size= queue-timeout-secs= rate-limit-tokens-per-second= \
                request-timeout-secs= retry-max-retries= retry-initial-backoff-ms= \
                retry-max-backoff-ms= disable-retries cb-failure-threshold= cb-success-threshold= \
                cb-timeout-duration-secs= disable-circuit-breaker health-check-interval-secs= \
                health-check-timeout-secs= health-check-endpoint= health-failure-threshold= \
                health-success-threshold= worker-startup-timeout-secs=",
        verdict: Verdict::Refused,
        reason: OF_THE_ROUTER,
    },
    Group {
        flags: "speculative-draft-model-path=",
        verdict: Verdict::Refused,
        reason: "Weir drafts with the checkpoint's own drafter",
    },
    Group {
        flags: "dp-size|dp|data-parallel-size=1 ep-size|ep|expert-parallel-size=1 \
                pp-size|pp|pipeline-parallel-size=1 enable-dp-attention enable-dp-lm-head \
                nnodes=1 node-rank=0 gpu-id-step=1",
        verdict: Verdict::Refused,
        reason: "a worker is one tensor-parallel group of adjacent GPUs on one host",
    },
    Group {
        flags: "json-model-override-args={} \
                cpu-offload-gb=0 enable-lora lora-paths= is-embedding enable-multimodal",
        verdict: Verdict::Refused,
        reason: "Weir runs a text checkpoint as it is stored",
    },
    Group {
        flags: "reasoning-parser=deepseek-v4,deepseek_v4,deepseekv4,deepseek-r1,qwen3,qwen3-thinking,granite,auto \
                tool-call-parser=deepseekv4,deepseek_v4,deepseek-v4,hermes,qwen25,qwen,granite,auto",
        verdict: Verdict::Refused,
        reason: "the parsers follow from the checkpoint, and Weir has only DeepSeek's, Qwen's and Granite's",
    },
    Group {
        flags: "device=cuda",
        verdict: Verdict::Refused,
        reason: "--backend chooses the device",
    },
    Group {
        flags: "download-dir=",
        verdict: Verdict::Refused,
        reason: "HF_HUB_CACHE chooses where models are kept",
    },
    Group {
        flags: "hicache-storage-backend-extra-config={}",
        verdict: Verdict::Refused,
        reason: "--hicache-storage-dir and --hicache-storage-size set up the disk tier",
    },
    Group {
        flags: "skip-tokenizer-init enable-custom-logit-processor enable-return-hidden-states \
                preferred-sampling-params= ssl-keyfile= ssl-certfile=",
        verdict: Verdict::Refused,
        reason: "the API has no such feature",
    },
];

/// SGLang's variables that set one of Weir's flags.
const VARIABLES: [(&str, &str); 6] = [
    ("SGLANG_ADMIN_API_KEY", "admin-api-key"),
    ("SGLANG_DEFAULT_THINKING", "default-thinking"),
    ("SGLANG_DSV4_REASONING_EFFORT", "default-reasoning-effort"),
    ("SGLANG_REQ_WAITING_TIMEOUT", "max-queue-wait"),
    ("SGLANG_TIMEOUT_KEEP_ALIVE", "header-timeout"),
    ("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", "hicache-storage-dir"),
];

/// How the names start of those of SGLang's variables that are known to change no reply.
const UNNEEDED_VARIABLES: [&str; 2] = ["SGLANG_HEALTH_CHECK_TIMEOUT", "SGLANG_DISAGGREGATION_"];

/// Marks the flags that are only recognised. They are hidden, so it is never shown.
const HEADING: &str = "SGLang's";

const RUNNING_TIMEOUT: &str = "SGLANG_REQ_RUNNING_TIMEOUT";

struct Flag {
    /// The first is its name.
    spellings: Vec<&'static str>,
    /// `None` for a switch.
    neutral_values: Option<&'static str>,
    group: &'static Group,
}

impl Flag {
    fn hidden(&self) -> Arg {
        let name = self.spellings[0];
        let arg = foreign(name).aliases(&self.spellings[1..]);
        match self.neutral_values {
            Some(_) => arg.action(ArgAction::Append).num_args(1..),
            None => arg.action(ArgAction::SetTrue),
        }
    }
}

fn flags() -> impl Iterator<Item = Flag> {
    GROUPS.iter().flat_map(|group| {
        group.flags.split_whitespace().map(move |flag| {
            let (names, values) = flag.split_once('=').map_or((flag, None), |(n, v)| (n, Some(v)));
            Flag { spellings: names.split('|').collect(), neutral_values: values, group }
        })
    })
}

fn foreign(name: &'static str) -> Arg {
    Arg::new(name).long(name).hide(true).help_heading(HEADING)
}

pub fn is_foreign(arg: &Arg) -> bool {
    arg.get_help_heading() == Some(HEADING)
}

/// Whether `command` runs with this flag of SGLang's, at least at some value.
#[cfg(test)]
pub fn is_ignored(command: &Command, arg: &Arg) -> bool {
    let is_refused = flags().any(|flag| {
        arg.get_long() == Some(flag.spellings[0])
            && flag.group.verdict == Verdict::Refused
            && flag.neutral_values.is_none_or(str::is_empty)
    });
    is_foreign(arg) && (command.get_name() == "router" || !is_refused)
}

/// SGLang's scripts rely on Python's argparse: a prefix names a flag, and the last value wins.
fn read_like_argparse(command: Command) -> Command {
    command.infer_long_args(true).args_override_self(true).mut_args(|arg| {
        let takes_values = arg.get_action().takes_values();
        arg.allow_negative_numbers(takes_values)
    })
}

/// Adds the flags to `command`, hidden from its help.
pub fn accept_flags(command: Command) -> Command {
    read_like_argparse(command.args(flags().map(|flag| flag.hidden())))
}

/// Adds those of the SGLang router's flags that `command` lacks, hidden from its help.
pub fn accept_router_flags(command: Command) -> Command {
    let of_router = flags().filter(|flag| flag.group.reason == OF_THE_ROUTER).map(|f| f.hidden());
    let of_model = ["model-path", "tokenizer-path"].map(foreign);
    let is_lacking =
        |arg: &Arg| command.get_arguments().all(|own| own.get_long() != arg.get_long());
    let lacking: Vec<_> = of_router.chain(of_model).filter(is_lacking).collect();
    read_like_argparse(command.args(lacking))
}

/// Logs those that were given.
pub fn review_router(settings: &Settings) {
    for Setting { name, .. } in settings.0.iter().filter(|s| s.foreign && s.origin.is_some()) {
        if name == "rate-limit-tokens-per-second" {
            tracing::warn!(
                "--{name} is ignored: Weir refuses requests by load, and has no rate limit"
            );
            continue;
        }
        tracing::info!(
            "--{name} is not needed: workers bound their own queues, and report their model, \
             health, load and cache to the router"
        );
    }
}

/// The value and the name of the variable of SGLang's that sets `flag`, if it is set.
pub fn variable_for(flag: &str) -> Option<(String, String)> {
    let (variable, _) = VARIABLES.iter().find(|(_, name)| *name == flag)?;
    Some((read_variable(variable)?, (*variable).into()))
}

/// SGLang turns its timeouts off with a value that is not positive.
fn read_variable(name: &str) -> Option<String> {
    let is_off =
        |value: &str| name.ends_with("_TIMEOUT") && value.parse().is_ok_and(|s: f64| s <= 0.0);
    std::env::var(name).ok().filter(|value| !value.trim().is_empty() && !is_off(value.trim()))
}

/// Fails on anything that cannot be ignored, and otherwise logs what is.
pub fn review(settings: &Settings) -> anyhow::Result<()> {
    let is_set = |setting: &&Setting| setting.origin.is_some() && setting.value != false;
    let given: Vec<_> = flags()
        .filter_map(|flag| {
            let mut given = settings.0.iter().filter(is_set);
            given.find(|setting| setting.name == flag.spellings[0]).map(|setting| (flag, setting))
        })
        .collect();
    for (flag, setting) in &given {
        let value = setting.value.as_array().and_then(|values| values.last()?.as_str());
        let mut neutral = flag.neutral_values.unwrap_or_default().split(',');
        let is_neutral = value.is_some_and(|value| neutral.any(|n| n.eq_ignore_ascii_case(value)));
        if flag.group.verdict == Verdict::Refused && !is_neutral {
            let value = value.map(|value| format!(" {value}")).unwrap_or_default();
            bail!("--{}{value} is not supported: {}", setting.name, flag.group.reason);
        }
    }
    if read_variable(RUNNING_TIMEOUT).is_some() {
        bail!("{RUNNING_TIMEOUT} is not supported: an admitted request runs to its end");
    }
    for (flag, Setting { name, .. }) in &given {
        match flag.group.verdict {
            Verdict::Ignored => tracing::warn!("--{name} is ignored: {}", flag.group.reason),
            _ => tracing::info!("--{name} is not needed: {}", flag.group.reason),
        }
    }
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if UNNEEDED_VARIABLES.iter().any(|start| name.starts_with(start)) {
            tracing::info!(
                "{name} is not needed: it tunes a part of SGLang that Weir does not have"
            );
        } else if name.starts_with("SGLANG_") && !VARIABLES.iter().any(|(known, _)| *known == name)
        {
            tracing::warn!("{name} is ignored: Weir does not read it");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{parser, settings::spellings};

    fn serve() -> Command {
        parser().find_subcommand("serve").unwrap().clone()
    }

    #[test]
    fn no_flag_is_both_implemented_and_ignored() {
        let serve = serve();
        let mut seen = std::collections::HashSet::new();
        for name in serve.get_arguments().flat_map(spellings) {
            assert!(seen.insert(name), "--{name} is defined twice");
        }
        for (variable, flag) in VARIABLES {
            assert!(seen.contains(flag), "{variable} sets --{flag}, which does not exist");
        }
    }

    #[test]
    fn the_manual_covers_every_flag_and_variable() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/guide/configuration.md");
        let manual = std::fs::read_to_string(path).unwrap();
        let serve = serve();
        let flags = serve
            .get_arguments()
            .filter(|arg| !arg.is_hide_set() || is_foreign(arg))
            .filter_map(Arg::get_long)
            .map(|name| format!("`--{name}`"));
        let variables = VARIABLES.iter().map(|(name, _)| format!("`{name}`"));
        let missing: Vec<_> =
            flags.chain(variables).filter(|name| !manual.contains(name)).collect();
        assert!(missing.is_empty(), "docs/guide/configuration.md lacks {}", missing.join(", "));
    }
}
