//! `weir serve`: one worker behind the HTTP API, from start-up to shutdown.

mod description;
mod flags;
mod front;
mod host;
mod peers;
mod signals;
pub mod startup;
mod systemd;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::anyhow;
use clap::Args;
use tokio::time::sleep;

pub use self::{
    description::{Description, Sources},
    flags::{HttpFlags, ModelFlags},
    front::Front,
    host::{PROGRESS_LINE, block_on, follow_supervisor, until},
    peers::{PeerFlags, Trust, accept_links},
    signals::{Hangup, Hangups, StopSignals},
};
use super::{
    backends,
    device::{self, DeviceFlags},
    logging::LogFlags,
    preflight,
    recording::RecordingFlags,
    scheduling::SchedulingFlags,
    settings::Settings,
    sglang,
};
use crate::{
    api::{self, BOOTSTRAP_PORT, Service},
    executor::Executor,
    progress,
    request::Generate,
    rpc::Model,
    telemetry::record::Capacity,
    worker::Engine,
    worker::RpcServer,
};

pub const EXAMPLES: &str = "\
Every flag can also be set as a variable (WEIR_MODEL_PATH) or in the file of --config. Sizes and times \
take a unit too, as in 300GB or 5m. SGLang's common flags are ignored with a line or refused by name, \
and any other is an error.

Examples:
  weir serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct
  weir serve --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --context-length 524288 --speculative-algorithm EAGLE
  # Write a file for --config.
  weir serve --model-path /models/DeepSeek-V4-Flash --dry-run > weir.toml";

/// The flags that can make two workers' state differ.
const MODEL_FLAGS: [&str; 9] = [
    "model-path",
    "revision",
    "load-format",
    "dtype",
    "quantization",
    "kv-cache-dtype",
    "index-key-dtype",
    "enable-deepseek-v4-fp4-indexer",
    "page-size",
];

#[derive(Args)]
pub struct ServeFlags {
    /// A TOML file of settings, named as the flags are
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Print the effective settings and exit, without loading anything
    #[arg(long)]
    pub dry_run: bool,

    /// Print the URL on standard output when ready, and exit when standard input closes
    #[arg(long, hide = true)]
    supervised: bool,

    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub http: HttpFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub scheduling: SchedulingFlags,
    #[command(flatten)]
    pub peers: PeerFlags,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    pub recording: RecordingFlags,

    /// A second port on which a prefill worker listens, for SGLang's router to name [default: 8998,
    /// if it is free]
    #[arg(long, value_name = "PORT", help_heading = "Peers")]
    disaggregation_bootstrap_port: Option<u16>,
}

impl ServeFlags {
    /// Finds the mistakes that can be found without loading anything.
    pub fn check(&self, settings: &Settings) -> anyhow::Result<()> {
        sglang::review(settings)?;
        self.scheduling.config()?;
        self.peers.given_secret()?;
        self.http.guards().map(drop)
    }

    async fn listen(&self) -> anyhow::Result<Front> {
        let (mut front, host) = (Front::open(&self.http).await?, &self.http.host);
        if self.scheduling.is_prefill() && !self.supervised {
            match self.disaggregation_bootstrap_port {
                Some(port) if port == self.http.port => {}
                Some(port) => (front.listen(host, port).await)
                    .map_err(|error| error.context("--disaggregation-bootstrap-port"))?,
                None => _ = front.listen(host, BOOTSTRAP_PORT).await,
            }
        }
        Ok(front)
    }
}

pub fn run(flags: ServeFlags, settings: &Settings) -> anyhow::Result<()> {
    flags.check(settings)?;
    if flags.dry_run {
        return settings.print();
    }
    preflight::check_host_cache(&flags)?;
    let device = flags.device.clone();
    device.backend.configure_nccl(Some(device.memory.tp_size), device.is_float32());
    // `weir up` has checked its workers together.
    let unchecked = (!flags.supervised).then(|| preflight::Worker::new(&flags)).transpose()?;
    block_on(serve(flags, settings, unchecked, move |dir| device::start(&device, dir)))
}

/// Serves with the executor that `open` makes from the checkpoint's folder.
pub fn run_with(
    flags: ServeFlags,
    settings: &Settings,
    open: impl FnOnce(&Path) -> anyhow::Result<Box<dyn Executor + Send>> + Send + 'static,
) -> anyhow::Result<()> {
    flags.check(settings)?;
    if flags.dry_run {
        return settings.print();
    }
    block_on(serve(flags, settings, None, open))
}

async fn serve(
    flags: ServeFlags,
    settings: &Settings,
    unchecked: Option<preflight::Worker>,
    open: impl FnOnce(&Path) -> anyhow::Result<Box<dyn Executor + Send>> + Send + 'static,
) -> anyhow::Result<()> {
    if flags.supervised {
        follow_supervisor();
    }
    let (trust, mut signals) = (flags.peers.trust()?, StopSignals::new()?);
    flags.scheduling.probe_storage()?;
    let mut front = flags.listen().await?;
    let (role, port) = (flags.scheduling.role(), front.addresses[0].port());
    let recorder = flags.recording.start(role, port, &trust.node, settings)?;

    let (model, config) = (flags.model.clone(), flags.scheduling.config()?);
    let (node, needs) = (trust.node.clone(), flags.device.needs());
    let loading = tokio::task::spawn_blocking(move || {
        let sources = match unchecked {
            Some(worker) => preflight::find_model(&model, needs, |_| Ok(vec![worker]))?,
            None => model.find(needs)?,
        };
        progress::begin("reading the tokenizer");
        let (text, description) = (sources.load_text()?, Description::encode(&model, &sources)?);
        let (executor, grammars) = (open(&sources.model_dir)?, text.grammars.clone());
        progress::begin_unwatched();
        let engine = Engine::start(executor, config, grammars, node, recorder)?;
        anyhow::Ok((Arc::new(engine), text, Arc::new(description)))
    });
    let (engine, text, description) = tokio::select! {
        loaded = loading => loaded??,
        stall = startup::watch(flags.scheduling.startup_timeout(), flags.supervised) => return Err(stall),
        () = signals.next() => {
            tracing::info!("stopped before the model was loaded");
            return Ok(());
        }
    };
    let recorder = engine.recorder().clone();
    recorder.ready(Capacity::of(engine.layout(), backends::opened_gpus()));
    let worker =
        RpcServer { engine: engine.clone(), model: identify(&engine, settings), description };
    accept_links(&front.server, trust.node.clone(), Arc::new(worker));
    let announce = |&address| trust.allowed.folder.as_ref()?.announce(&From::from(address)).ok();
    let announcements: Vec<_> = front.addresses.iter().filter_map(announce).collect();
    let settings = api::Settings {
        allowed_peers: trust.allowed,
        is_prefill: flags.scheduling.is_prefill(),
        ..flags.model.api_settings(&text, &flags.http, settings)
    };
    front.server.start_serving(Service::new(engine.clone(), text, settings).recorded_by(recorder));
    if flags.supervised {
        host::report_address(front.addresses[0])?;
    } else {
        front.announce_ready(engine.clone());
    }

    let mut failure = tokio::select! {
        () = signals.next() => None,
        why = engine.failed() => Some(why),
    };
    engine.drain();
    drop(announcements);
    if failure.is_none() {
        failure = wind_down(&engine, &mut front, &flags.http, &mut signals).await;
    }
    front.close().await;
    failure.map_or(Ok(()), |why| Err(anyhow!("the engine has failed: {why}")))
}

fn identify(engine: &Engine, settings: &Settings) -> Model {
    let flag = |name: &str| Some((name.into(), settings.get(name)?.value.to_string()));
    Model::of(engine.layout(), MODEL_FLAGS.into_iter().filter_map(flag).collect())
}

/// Lets requests finish and stops the engine. Returns why the engine failed, if it did meanwhile.
async fn wind_down(
    engine: &Engine,
    front: &mut Front,
    http: &HttpFlags,
    signals: &mut StopSignals,
) -> Option<String> {
    let finished = async {
        front.drain().await;
        // Those that came from peers have no HTTP connection.
        until(|| engine.status().running_requests + engine.status().queued_requests == 0).await;
    };
    let failure = tokio::select! {
        () = finished => None,
        () = sleep(http.begin_grace()) => None,
        () = signals.next() => None,
        why = engine.failed() => Some(why),
    };
    tokio::select! {
        () = engine.shutdown() => tracing::info!("stopped"),
        () = signals.next() => tracing::warn!("stopped without waiting for the engine"),
    }
    failure
}
