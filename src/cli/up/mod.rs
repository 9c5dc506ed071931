//! `weir up`: a router in this process, and a prefill and a decode worker as its children.

mod child;
mod shares;
mod supervisor;

use std::{ffi::OsString, path::Path, pin::pin, time::Duration};

use anyhow::ensure;
use clap::FromArgMatches;
use futures_util::future::try_join_all;
use tokio::sync::watch;

use self::{child::SpawnArgs, shares::Devices, supervisor::Supervisor};
use super::{
    Cli, Command, backends, parser, preflight,
    router::Gateway,
    serve::{self, Hangup, Hangups, ServeFlags, StopSignals, startup},
    settings::Settings,
};
use crate::{
    model, progress,
    router::{Config, Role},
};

pub const EXAMPLES: &str = "\
Every flag can also be set as a variable (WEIR_MODEL_PATH) or in the file of --config. The two sizes of \
the cache are for both workers together, and other flags for each. SIGHUP replaces the workers one at a \
time.

Examples:
  weir up --model-path HuggingFaceTB/SmolLM2-135M-Instruct
  weir up --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --enable-hierarchical-cache --hicache-size 300GB";

const ROLES: [(&str, Role); 2] = [("prefill", Role::Prefill), ("decode", Role::Decode)];
/// What a stopping worker gets beyond its grace period, to bring its disk cache up to date.
const SAVING: Duration = Duration::from_secs(120);

/// Says where the flags of `weir serve` mean something else here.
pub fn adapt_help(command: clap::Command) -> clap::Command {
    command.mut_args(|arg| match arg.get_long() {
        Some("disaggregation-mode" | "disaggregation-bootstrap-port") => arg.hide(true),
        Some("tp-size") => arg.hide_default_value(true).help(
            "How many devices each worker has [default: for DeepSeek-V4 half of the NVIDIA cards, else 1]",
        ),
        Some("hicache-size") => arg.help(
            "The host cache's size for both workers, such as 300 or 1.5TB; 0 uses --hicache-ratio",
        ),
        _ => arg,
    })
}

pub fn run(flags: &ServeFlags, settings: &Settings) -> anyhow::Result<()> {
    ensure!(
        settings.get("disaggregation-mode").is_none_or(|mode| mode.origin.is_none()),
        "`weir up` starts both roles, so it takes no --disaggregation-mode"
    );
    flags.check(settings)?;
    if flags.dry_run {
        return settings.print();
    }
    preflight::check_host_cache(flags)?;
    flags.scheduling.probe_storage()?;
    let timeout = flags.scheduling.startup_timeout();
    serve::block_on(async {
        let (mut signals, hangups) = (StopSignals::new()?, Hangups::new()?);
        let (http, trust) = (&flags.http, flags.peers.trust()?);
        let secret = trust.improvised_secret.clone();
        let config = Config { supervises: true, ..Config::default() };
        let gateway = Gateway::open(http, trust, config, &flags.recording, settings).await?;
        let instance = gateway.router.recorder.instance();
        let arguments = tokio::select! {
            arguments = worker_arguments(flags, settings, instance) => arguments?,
            stall = startup::watch(timeout, false) => return Err(stall),
            () = signals.next() => {
                tracing::info!("stopped before the workers were started");
                return Ok(());
            }
        };
        // Read once: after an upgrade this path holds the new program, which SIGHUP then starts.
        let program = std::env::current_exe()?;
        let time_limit = http.shutdown_grace_period_secs + SAVING;
        let supervisor = |((name, role), args)| {
            let spawn_args =
                SpawnArgs { name, program: program.clone(), args, secret: secret.clone() };
            Supervisor::new(spawn_args, role, gateway.router.clone(), time_limit)
        };
        let supervisors: Vec<_> = ROLES.into_iter().zip(arguments).map(supervisor).collect();
        supervise(gateway, &supervisors, settings, timeout, signals, hangups).await
    })
}

async fn supervise(
    mut gateway: Gateway,
    supervisors: &[Supervisor],
    settings: &Settings,
    startup_timeout: Duration,
    mut signals: StopSignals,
    mut hangups: Hangups,
) -> anyhow::Result<()> {
    let (stop, stopped) = watch::channel(());
    let mut keeping =
        pin!(try_join_all(supervisors.iter().map(|supervisor| supervisor.run(stopped.clone()))));
    let serving = async {
        // The workers watch their own start-up, so this only passes their progress on to systemd.
        tokio::select! {
            () = all_serving(supervisors) => {}
            stall = startup::watch(startup_timeout, false) => return Err(stall),
        }
        gateway.start(settings).await?;
        while hangups.next().await == Hangup::Sent {
            replace_in_turn(supervisors).await;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        kept = &mut keeping => return kept.map(drop),
        served = serving => served?,
        () = signals.next() => {}
    }
    tokio::select! {
        kept = &mut keeping => return kept.map(drop),
        () = gateway.drain(&mut signals) => {}
    }
    gateway.front.close().await;
    gateway.router.remove_all();
    drop(stop);
    tokio::select! {
        _ = keeping => tracing::info!("stopped"),
        () = signals.next() => tracing::warn!("stopped without waiting for the workers"),
    }
    Ok(())
}

async fn all_serving(supervisors: &[Supervisor]) {
    for supervisor in supervisors {
        supervisor.serving().await;
    }
}

/// A worker goes only while the other serves. If its successor cannot start, the other stays.
async fn replace_in_turn(supervisors: &[Supervisor]) {
    tracing::info!("replacing the workers, one at a time");
    for supervisor in supervisors {
        all_serving(supervisors).await;
        supervisor.replace();
    }
    all_serving(supervisors).await;
    tracing::info!("the workers have been replaced");
}

/// Each worker's command line: ours, followed by what overrides it. The model is downloaded and the
/// backend chosen here, once, so that no restart can come back with another.
async fn worker_arguments(
    flags: &ServeFlags,
    settings: &Settings,
    instance: &str,
) -> anyhow::Result<[Vec<OsString>; 2]> {
    let (model, device) = (flags.model.clone(), flags.device.clone());
    let (settings, instance) = (settings.clone(), instance.to_owned());
    let choose = move || {
        progress::begin("looking for devices");
        let backend = device.choose_backend()?;
        progress::begin_unwatched();
        let chosen = [
            format!("--served-model-name={}", model.served_name()),
            format!("--backend={backend}"),
            format!("--instance-name={instance}"),
        ];
        let arguments = |dir: &Path| {
            let shards = model::Config::read(dir)?.spec.tensor_parallel;
            let devices = Devices { gpus: backends::gpus(backend), shards };
            anyhow::Ok(command_lines(dir, &chosen, shares::divide(&settings, devices)))
        };
        let workers = |dir: &Path| arguments(dir)?.iter().map(|args| needs_of(args)).collect();
        arguments(&preflight::find_model(&model, device.needs(), workers)?.model_dir)
    };
    tokio::task::spawn_blocking(choose).await?
}

fn command_lines(dir: &Path, chosen: &[String], shares: [Vec<String>; 2]) -> [Vec<OsString>; 2] {
    let mut shares = shares.into_iter();
    ROLES.map(|(role, _)| {
        let mut args: Vec<OsString> = vec!["serve".into()];
        args.extend(std::env::args_os().skip(2));
        args.extend(["--model-path".into(), dir.into()]);
        args.extend(["--supervised", "--host=127.0.0.1", "--port=0"].map(OsString::from));
        args.push(format!("--disaggregation-mode={role}").into());
        args.extend(chosen.iter().chain(&shares.next().unwrap_or_default()).map(OsString::from));
        args
    })
}

/// Reads a worker's command line as that worker will.
fn needs_of(args: &[OsString]) -> anyhow::Result<preflight::Worker> {
    let (matches, _) = Settings::parse(parser(), [&["weir".into()], args].concat())?;
    let Command::Serve(flags) = Cli::from_arg_matches(&matches)?.command else {
        unreachable!("a worker's command is `serve`")
    };
    preflight::Worker::new(&flags)
}
