//! SGLang's common flags and variables that Weir does not implement, so that a usual launch script
//! can be used as it is. Each is ignored with one line in the log, or refused if ignoring it would
//! change results or capacity. `docs/guide/configuration.md` lists them, and a test keeps it complete.

use std::ffi::OsStr;

use anyhow::bail;
use clap::{
    Arg, ArgAction, Command,
    builder::{PossibleValue, PossibleValuesParser, TypedValueParser},
    error::ErrorKind,
};

use crate::config::{RouterConfig, Section};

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

const RUNNING_TIMEOUT: &str = "SGLANG_REQ_RUNNING_TIMEOUT";

/// What the SGLang router needs to find a tokenizer, which Weir's gets from its workers.
const MODEL_OF_THE_ROUTER: Group = Group {
    flags: "model-path= tokenizer-path=",
    verdict: Verdict::Unneeded,
    reason: OF_THE_ROUTER,
};

/// A flag of SGLang's that Weir only recognises.
pub struct Flag {
    /// The first is its name.
    pub spellings: Vec<&'static str>,
    /// `None` for a switch.
    neutral_values: Option<&'static str>,
    group: &'static Group,
}

/// A flag that is set, with its last value unless it is a switch.
pub struct Given {
    pub flag: Flag,
    pub value: Option<String>,
}

impl Flag {
    pub fn takes_values(&self) -> bool {
        self.neutral_values.is_some()
    }

    fn name(&self) -> &'static str {
        self.spellings[0]
    }

    fn hidden(&self) -> Arg {
        let arg = Arg::new(self.name()).long(self.name()).aliases(&self.spellings[1..]).hide(true);
        match self.takes_values() {
            true => arg.action(ArgAction::Append).num_args(1..),
            false => arg.action(ArgAction::SetTrue),
        }
    }
}

fn flags_of(group: &'static Group) -> impl Iterator<Item = Flag> {
    group.flags.split_whitespace().map(move |flag| {
        let (names, values) = flag.split_once('=').map_or((flag, None), |(n, v)| (n, Some(v)));
        Flag { spellings: names.split('|').collect(), neutral_values: values, group }
    })
}

pub fn worker_flags() -> Vec<Flag> {
    GROUPS.iter().flat_map(flags_of).collect()
}

/// Those of the SGLang router's flags that Weir's router lacks.
pub fn router_flags() -> Vec<Flag> {
    let own = RouterConfig::fields();
    let groups = GROUPS.iter().filter(|group| group.reason == OF_THE_ROUTER);
    let flags = groups.chain([&MODEL_OF_THE_ROUTER]).flat_map(flags_of);
    flags.filter(|flag| own.iter().all(|field| field.about.name != flag.name())).collect()
}

/// Whether `command` runs with this flag of SGLang's, at least at some value.
#[cfg(test)]
pub fn is_ignored(command: &Command, arg: &Arg) -> bool {
    let is_it = |flag: &Flag| arg.get_long() == Some(flag.name());
    let is_refused = |flag: &Flag| {
        flag.group.verdict == Verdict::Refused && flag.neutral_values.is_none_or(str::is_empty)
    };
    match command.get_name() {
        "router" => router_flags().iter().any(is_it),
        _ => worker_flags().iter().any(|flag| is_it(flag) && !is_refused(flag)),
    }
}

/// Adds `flags` to `command`, hidden from its help. SGLang's scripts also rely on Python's argparse,
/// where a prefix names a flag and the last value wins.
pub fn accept(command: Command, flags: &[Flag]) -> Command {
    let command = command.args(flags.iter().map(Flag::hidden));
    command.infer_long_args(true).args_override_self(true).mut_args(|arg| {
        let takes_values = arg.get_action().takes_values();
        let arg = arg.allow_negative_numbers(takes_values);
        let choices = (arg.get_id() == "quantization").then(|| arg.get_possible_values());
        match choices {
            Some(choices) => arg.value_parser(FewerChoices(choices)),
            None => arg,
        }
    })
}

/// For a flag that has more choices in SGLang. Those are refused as its unsupported flags are.
#[derive(Clone)]
struct FewerChoices(Vec<PossibleValue>);

impl TypedValueParser for FewerChoices {
    type Value = String;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<String, clap::Error> {
        PossibleValuesParser::new(self.0.clone()).parse_ref(command, arg, value).map_err(|_| {
            let (name, value) = (arg.and_then(Arg::get_long).unwrap_or_default(), value.display());
            let ours: Vec<_> = self.0.iter().map(PossibleValue::get_name).collect();
            let line =
                format!("--{name} {value} is not supported: Weir has {}\n", ours.join(" and "));
            clap::Error::raw(ErrorKind::InvalidValue, line)
        })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.iter().cloned()))
    }
}

pub fn log_ignored_by_router(given: &[Given]) {
    for name in given.iter().map(|given| given.flag.name()) {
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

/// Fails on a flag or a variable that cannot be ignored.
pub fn refuse_unsupported(given: &[Given]) -> anyhow::Result<()> {
    for Given { flag, value } in given {
        let mut neutral = flag.neutral_values.unwrap_or_default().split(',');
        let is_neutral = value.as_ref().is_some_and(|v| neutral.any(|n| n.eq_ignore_ascii_case(v)));
        if flag.group.verdict == Verdict::Refused && !is_neutral {
            let value = value.as_ref().map(|value| format!(" {value}")).unwrap_or_default();
            bail!("--{}{value} is not supported: {}", flag.name(), flag.group.reason);
        }
    }
    if read_variable(RUNNING_TIMEOUT).is_some() {
        bail!("{RUNNING_TIMEOUT} is not supported: an admitted request runs to its end");
    }
    Ok(())
}

/// Logs a line for each flag and each variable that a worker ignores.
pub fn log_ignored(given: &[Given]) {
    for Given { flag, .. } in given {
        let (name, reason) = (flag.name(), flag.group.reason);
        match flag.group.verdict {
            Verdict::Ignored => tracing::warn!("--{name} is ignored: {reason}"),
            _ => tracing::info!("--{name} is not needed: {reason}"),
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{parser, tests::spellings};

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
        let foreign = worker_flags();
        let is_foreign = |arg: &Arg| foreign.iter().any(|flag| arg.get_id() == flag.name());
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
