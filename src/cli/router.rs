//! `weir router`: the HTTP API over remote workers, from start-up to shutdown.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use tokio::time::{sleep, timeout};

use super::{
    logging::LogFlags,
    recording::RecordingFlags,
    serve::{self, Description, Front, HttpFlags, PeerFlags, StopSignals, Trust},
    settings::Settings,
    sglang,
    values::{seconds, seconds_or_zero},
};
use crate::{
    api::{self, Service},
    router::{Config, Role, Router},
    telemetry::record::ROUTER,
    transport::Address,
};

pub const EXAMPLES: &str = "\
The router takes the tokenizer and the model's settings from its workers. Every flag can also be set \
as a variable (WEIR_PORT) or in the file of --config. The SGLang router's other flags are accepted.

Examples:
  weir router --prefill http://127.0.0.1:30001 --decode http://127.0.0.1:30002
  weir router --worker-urls http://10.0.0.1:30000 http://10.0.0.2:30000";

/// How long the other workers get to answer once the first has, so that requests do not start on
/// half of a fleet that is all there.
const GATHERING: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct RouterFlags {
    /// A TOML file of settings, named as the flags are
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Print the effective settings and exit
    #[arg(long)]
    dry_run: bool,

    /// Workers that each serve whole requests
    #[arg(long, value_name = "URL", num_args = 1.., value_delimiter = ',')]
    worker_urls: Vec<Address>,

    /// Split requests between prefill and decode workers; --prefill and --decode imply it
    #[arg(long)]
    pd_disaggregation: bool,

    /// A prefill worker; a bootstrap port after it is not needed. Repeat for each
    #[arg(long, value_name = "URL", num_args = 1..=2, value_delimiter = ',')]
    prefill: Vec<String>,

    /// A decode worker. Repeat for each
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    decode: Vec<Address>,

    /// Take every address of each worker's name as a worker, and look the names up again this often
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    dns_discovery_interval: Option<Duration>,

    /// Exit if no worker has answered after this long
    #[arg(long, value_name = "SECONDS", default_value = "1800", value_parser = seconds)]
    worker_startup_timeout_secs: Duration,

    /// How many more workers a request may try, after refusals or after losing its own
    #[arg(long, value_name = "N", default_value_t = Config::default().max_retries)]
    retry_max_retries: u32,

    /// The same as --retry-max-retries 0
    #[arg(long)]
    disable_retries: bool,

    /// How long an admitted request waits for a worker when none is left
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_zero)]
    #[arg(default_value = Config::default().failover_timeout.as_secs().to_string())]
    failover_timeout: Duration,

    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    peers: PeerFlags,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    recording: RecordingFlags,
}

impl RouterFlags {
    fn config(&self) -> Config {
        Config {
            max_retries: if self.disable_retries { 0 } else { self.retry_max_retries },
            failover_timeout: self.failover_timeout,
            supervises: false,
        }
    }

    fn workers(&self) -> anyhow::Result<Vec<(Address, Role)>> {
        let is_port = |word: &str| word.parse::<u16>().is_ok() || word.eq_ignore_ascii_case("none");
        let mut workers = Vec::new();
        for url in self.prefill.iter().filter(|word| !is_port(word)) {
            let address = url.parse().map_err(|why| anyhow!("--prefill {url}: {why}"))?;
            workers.push((address, Role::Prefill));
        }
        workers.extend(self.decode.iter().map(|url| (url.clone(), Role::Decode)));
        ensure!(
            self.worker_urls.is_empty() || (workers.is_empty() && !self.pd_disaggregation),
            "--worker-urls excludes --pd-disaggregation, --prefill and --decode"
        );
        workers.extend(self.worker_urls.iter().map(|url| (url.clone(), Role::Regular)));
        ensure!(!workers.is_empty(), "name a worker with --worker-urls, --prefill or --decode");
        for (at, (address, _)) in workers.iter().enumerate() {
            ensure!(workers[..at].iter().all(|(a, _)| a != address), "{address} is named twice");
        }
        Ok(workers)
    }
}

pub fn run(flags: &RouterFlags, settings: &Settings) -> anyhow::Result<()> {
    sglang::review_router(settings);
    let workers = flags.workers()?;
    flags.http.guards()?;
    flags.peers.given_secret()?;
    if flags.dry_run {
        return settings.print();
    }
    serve::block_on(async {
        let mut signals = StopSignals::new()?;
        let trust = flags.peers.trust()?;
        let mut gateway =
            Gateway::open(&flags.http, trust, flags.config(), &flags.recording, settings).await?;
        match flags.dns_discovery_interval {
            Some(interval) => {
                drop(tokio::spawn(gateway.router.clone().discover(workers, interval)))
            }
            None => {
                workers.into_iter().for_each(|(address, role)| gateway.router.add(address, role))
            }
        }
        tracing::info!("waiting for a worker");
        tokio::select! {
            started = timeout(flags.worker_startup_timeout_secs, gateway.start(settings)) => {
                started.context("no worker answered within --worker-startup-timeout-secs")??;
            }
            () = signals.next() => {
                tracing::info!("stopped before a worker had answered");
                return Ok(());
            }
        }
        signals.next().await;
        gateway.drain(&mut signals).await;
        gateway.front.close().await;
        tracing::info!("stopped");
        Ok(())
    })
}

/// A router and its HTTP server.
pub struct Gateway {
    pub router: Arc<Router>,
    pub front: Front,
    http: HttpFlags,
    trust: Trust,
}

impl Gateway {
    pub async fn open(
        http: &HttpFlags,
        trust: Trust,
        config: Config,
        recording: &RecordingFlags,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let front = Front::open(http).await?;
        let recorder = recording.start(ROUTER, front.addresses[0].port(), &trust.node, settings)?;
        let router = Router::new(trust.node.clone(), config, recorder);
        Ok(Self { router, front, http: http.clone(), trust })
    }

    /// Waits for a worker, learns the model from it, and starts to serve.
    pub async fn start(&self, settings: &Settings) -> anyhow::Result<()> {
        let description = self.router.description().await;
        let load = move || {
            let description = Description::decode(&description)?;
            anyhow::Ok((description.load_text()?, description.flags))
        };
        let loaded = tokio::task::spawn_blocking(load).await?;
        let (text, model) = loaded.context("cannot load the workers' tokenizer")?;
        let all_there = || self.router.workers().iter().all(|worker| worker.is_healthy);
        _ = timeout(GATHERING, serve::until(all_there)).await;

        let mut settings = api::Settings {
            allowed_peers: self.trust.allowed.clone(),
            ..model.api_settings(&text, &self.http, settings)
        };
        settings.flags.entry("model_path").or_insert(model.model_path.into());
        self.front.server.start_serving(Service::over_router(self.router.clone(), text, settings));
        self.router.record_as_ready();
        self.front.announce_ready(self.router.clone());
        Ok(())
    }

    /// Lets requests finish, within the grace period or until another signal, and ends the rest.
    pub async fn drain(&mut self, signals: &mut StopSignals) {
        self.router.drain();
        tokio::select! {
            () = self.front.drain() => {}
            () = sleep(self.http.begin_grace()) => {}
            () = signals.next() => {}
        }
        self.router.close();
    }
}
