//! `weir up`: a router in this process, and a prefill and a decode worker as its children.
//!
//! `shares` divides the host between the two, `restart` keeps each running, and `child` is one run
//! of a worker's process, which is handed its config on standard input. `changes` says whether a
//! SIGHUP concerns them.

mod changes;
mod child;
mod restart;
mod shares;

use std::{path::Path, pin::pin, rc::Rc, time::Duration};

use futures_util::future::try_join_all;
use tokio::sync::watch;

use self::{
    changes::Changes,
    child::SpawnArgs,
    restart::Supervisor,
    shares::{Devices, Share},
};
use crate::{
    api,
    config::{Backend, DisaggregationMode, PublicValues, Secret, WorkerConfig},
    model, progress,
    router::{self, Role},
    server::{
        self, Trust, reread,
        router::RouterServer,
        signals::{Hangup, Hangups, StopSignals},
        systemd,
    },
    worker::{
        backends::{self, Backends},
        preflight, startup,
    },
};

const ROLES: [(DisaggregationMode, Role); 2] =
    [(DisaggregationMode::Prefill, Role::Prefill), (DisaggregationMode::Decode, Role::Decode)];
/// What a stopping worker gets beyond its grace period, to bring its disk cache up to date.
const SAVE_TIMEOUT: Duration = Duration::from_secs(120);

/// Serves until a signal, with a checked config. Each start of a worker calls `reload` for the
/// config as it is by then.
pub fn run(
    config: &WorkerConfig,
    settings: PublicValues,
    reload: impl Fn() -> anyhow::Result<WorkerConfig> + 'static,
) -> anyhow::Result<()> {
    preflight::check_host_cache(&config.cache)?;
    preflight::check_disk_cache(&config.cache)?;
    let (timeout, reload) = (config.watchdog.startup_timeout(), Rc::new(reload));
    server::run(async |recording| {
        let (mut signals, hangups) = (StopSignals::new()?, Hangups::new()?);
        let (http, trust) = (&config.http, Trust::new(&config.peers)?);
        let secret = trust.improvised_secret.as_deref().map(Secret::new);
        let routes = router::Config { supervises: true, ..router::Config::default() };
        let server =
            RouterServer::open(routes, http, trust, &config.recorder, recording, settings).await?;
        // `supervise` itself stops when the terminal closes.
        reread::on_hangups(&server.front.server, http, || ())?;
        let (whole, instance) = (config.clone(), server.router.recorder.instance().to_owned());
        let assigning = tokio::task::spawn_blocking(move || assign(&whole, instance, secret));
        let assignments = tokio::select! {
            assignments = assigning => assignments??,
            stall = watch_startup(timeout) => return Err(stall),
            () = signals.next() => {
                tracing::info!("stopped before the workers were started");
                return Ok(());
            }
        };
        // Read once: after an upgrade this path holds the new program, which SIGHUP then starts.
        let program = std::env::current_exe()?;
        let stop_timeout = http.shutdown_grace_period_secs + SAVE_TIMEOUT;
        let supervisor = |((mode, role), assignment): ((DisaggregationMode, _), Assignment)| {
            let reload = reload.clone();
            let config = Box::new(move || Ok(assignment.apply(reload()?)));
            let spawn_args = SpawnArgs { name: mode.name(), program: program.clone(), config };
            Supervisor::new(spawn_args, role, server.router.clone(), stop_timeout)
        };
        let supervisors: Vec<_> = ROLES.into_iter().zip(assignments).map(supervisor).collect();
        let changes = Changes::new(program.clone(), config, reload.clone());
        supervise(server, &supervisors, timeout, signals, hangups, changes).await
    })
}

async fn watch_startup(timeout: Duration) -> anyhow::Error {
    startup::watch(timeout, || systemd::extend_start(timeout)).await
}

async fn supervise(
    mut server: RouterServer,
    supervisors: &[Supervisor],
    startup_timeout: Duration,
    mut signals: StopSignals,
    mut hangups: Hangups,
    mut changes: Changes,
) -> anyhow::Result<()> {
    let (stop, stopped) = watch::channel(());
    let mut running =
        pin!(try_join_all(supervisors.iter().map(|supervisor| supervisor.run(stopped.clone()))));
    let serving = async {
        // The workers watch their own start-up, so this only passes their progress on to systemd.
        tokio::select! {
            () = all_serving(supervisors) => {}
            stall = watch_startup(startup_timeout) => return Err(stall),
        }
        server.start().await?;
        while hangups.next().await == Hangup::Sent {
            if changes.concern_workers() {
                replace_in_turn(supervisors).await;
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        ended = &mut running => return ended.map(drop),
        served = serving => served?,
        () = signals.next() => {}
    }
    tokio::select! {
        ended = &mut running => return ended.map(drop),
        () = server.drain(&mut signals) => {}
    }
    server.front.close().await;
    server.router.remove_all();
    drop(stop);
    tokio::select! {
        _ = running => tracing::info!("stopped"),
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

/// What the supervisor decides for a worker. It decides once, so that no restart comes back with
/// another model, another backend or the other worker's GPUs.
struct Assignment {
    mode: DisaggregationMode,
    model_dir: String,
    served_name: String,
    backend: Backend,
    instance: String,
    /// The peer secret, if the worker could not find it by itself.
    secret: Option<Secret>,
    is_for_team: bool,
    share: Share,
}

impl Assignment {
    fn apply(&self, mut config: WorkerConfig) -> WorkerConfig {
        config.model.model_path = self.model_dir.clone();
        config.model.served_model_name = Some(self.served_name.clone());
        (config.http.host, config.http.port) = ("127.0.0.1".into(), 0);
        (config.http.ssl_certfile, config.http.ssl_keyfile) = (None, None);
        // Only the router holds a team to its limits and knows who has been revoked, so a worker's
        // own API gets a key that no one has.
        if self.is_for_team {
            config.http.api_key = Some(Secret::new(&api::keys::generate()));
            config.http.admin_api_key = None;
        }
        config.http.api_keys_file = None;
        config.device.backend = self.backend;
        config.disaggregation.disaggregation_mode = Some(self.mode);
        config.recorder.instance_name = Some(self.instance.clone());
        config.peers.peer_secret = self.secret.clone().or(config.peers.peer_secret);
        self.share.apply(&mut config);
        config
    }
}

/// Chooses the backend, divides the host, and downloads the model if both workers fit. Blocks.
fn assign(
    config: &WorkerConfig,
    instance: String,
    secret: Option<Secret>,
) -> anyhow::Result<Vec<Assignment>> {
    progress::begin("looking for devices");
    let backend = Backends::of_worker(config).decide()?;
    progress::begin_unwatched();
    let gpus = if backend == Backend::Cuda { backends::nvidia_gpus() } else { 0 };
    let assignments = |dir: &Path| -> anyhow::Result<Vec<Assignment>> {
        let shards = model::Config::read(dir)?.spec.tensor_parallel;
        let assignment = |((mode, _), share)| Assignment {
            mode,
            model_dir: dir.display().to_string(),
            served_name: config.model.served_name().into(),
            backend,
            instance: instance.clone(),
            secret: secret.clone(),
            is_for_team: config.http.is_for_team(),
            share,
        };
        let shares = shares::divide(config, Devices { gpus, shards });
        Ok(ROLES.into_iter().zip(shares).map(assignment).collect())
    };
    let workers =
        |dir: &Path| Ok(assignments(dir)?.iter().map(|a| a.apply(config.clone())).collect());
    assignments(&preflight::find_model(config, workers)?.model_dir)
}
