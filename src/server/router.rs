//! A router behind the HTTP API.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use serde_json::{Map, Value};
use tokio::time::{sleep, timeout};

use super::{
    Front, Recording, Trust,
    description::Description,
    reread,
    signals::{StopSignals, stop_self},
    until,
};
use crate::{
    api::{self, Service},
    config::{HttpConfig, PublicValues, RecorderConfig, RouterConfig},
    router::{self, Role, Router},
    setting::Setting,
    telemetry::record::ROUTER,
};

/// How long the other workers get to answer once the first has, so that requests do not start on
/// half of a fleet that is all there.
const GATHER_TIMEOUT: Duration = Duration::from_secs(1);

/// Routes to the workers of a checked config until a signal.
pub fn run(config: &RouterConfig, settings: PublicValues) -> anyhow::Result<()> {
    let RouterConfig { routing, http, peers, recorder, .. } = config;
    let given = routing.workers()?;
    let by_role = [
        (given.prefill, Role::Prefill),
        (given.decode, Role::Decode),
        (given.regular, Role::Regular),
    ];
    let workers: Vec<_> = (by_role.into_iter())
        .flat_map(|(addresses, role)| addresses.into_iter().map(move |address| (address, role)))
        .collect();
    super::run(async |recording| {
        let (mut signals, trust) = (StopSignals::new()?, Trust::new(peers)?);
        let routes = router::Config::new(routing);
        let mut server =
            RouterServer::open(routes, http, trust, recorder, recording, settings).await?;
        reread::on_hangups(&server.front.server, http, stop_self)?;
        match routing.dns_discovery_interval {
            Some(interval) => drop(tokio::spawn(server.router.clone().discover(workers, interval))),
            None => {
                workers.into_iter().for_each(|(address, role)| server.router.add(address, role))
            }
        }
        tracing::info!("waiting for a worker");
        tokio::select! {
            started = timeout(routing.worker_startup_timeout_secs, server.start()) => {
                let setting = Setting::WorkerStartupTimeoutSecs;
                started.with_context(|| format!("no worker answered within {setting}"))??;
            }
            () = signals.next() => {
                tracing::info!("stopped before a worker had answered");
                return Ok(());
            }
        }
        signals.next().await;
        server.drain(&mut signals).await;
        server.front.close().await;
        tracing::info!("stopped");
        Ok(())
    })
}

/// A router and its HTTP server.
pub struct RouterServer {
    pub router: Arc<Router>,
    pub front: Front,
    http: HttpConfig,
    trust: Trust,
    /// What `/server_info` shows.
    settings: Map<String, Value>,
}

impl RouterServer {
    pub async fn open(
        routes: router::Config,
        http: &HttpConfig,
        trust: Trust,
        recorder: &RecorderConfig,
        recording: &Recording,
        settings: Map<String, Value>,
    ) -> anyhow::Result<Self> {
        let front = Front::open(http).await?;
        let port = front.addresses[0].port();
        let recorder = recording.start(recorder, ROUTER, port, &trust.node, settings.clone())?;
        let router = Router::new(trust.node.clone(), routes, recorder);
        Ok(Self { router, front, http: http.clone(), trust, settings })
    }

    /// Waits for a worker, learns the model from it, and starts to serve.
    pub async fn start(&self) -> anyhow::Result<()> {
        let description = self.router.description().await;
        let load = move || {
            let description = Description::decode(&description)?;
            anyhow::Ok((description.load_text()?, description.defaults))
        };
        let loaded = tokio::task::spawn_blocking(load).await?;
        let (text, defaults) = loaded.context("cannot load the workers' tokenizer")?;
        let all_there = || self.router.workers().iter().all(|worker| worker.is_healthy);
        _ = timeout(GATHER_TIMEOUT, until(all_there)).await;

        let mut settings = api::Settings {
            flags: self.settings.clone(),
            allowed_peers: self.trust.allowed.clone(),
            ..defaults.api_settings(&text, &self.http)
        };
        settings.flags.entry("model_path").or_insert(defaults.model_path.into());
        self.front.server.start_serving(Service::over_router(self.router.clone(), text, settings));
        self.router.record_as_ready();
        self.front.announce_ready(self.router.clone());
        Ok(())
    }

    /// Lets requests finish, within the grace period or until another signal, and ends the rest.
    pub async fn drain(&mut self, signals: &mut StopSignals) {
        self.router.drain();
        let grace_period = self.front.announce_stop();
        tokio::select! {
            () = self.front.drain() => {}
            () = sleep(grace_period) => {}
            () = signals.next() => {}
        }
        self.router.close();
    }
}
