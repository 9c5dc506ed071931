//! `weir serve`: one worker behind the HTTP API, from start-up to shutdown.

mod flags;
mod host;
mod peers;

use std::{io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::anyhow;
use clap::Args;
use futures_channel::oneshot;
use tokio::time::{sleep, timeout};

use self::{
    flags::{HttpFlags, ModelFlags},
    host::StopSignals,
    peers::PeerFlags,
};
use super::{
    device::{self, DeviceFlags},
    logging::LogFlags,
    scheduling::SchedulingFlags,
    settings::Settings,
    sglang,
};
use crate::{
    api::{Guards, Server, Service},
    engine::{self, Engine},
};

pub const EXAMPLES: &str = "\
Every flag can also be set as a variable (WEIR_MODEL_PATH) or in the file of --config. SGLang's other
flags are accepted, or refused by name.

Examples:
  weir serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct
  weir serve --model-path /models/DeepSeek-V4-Flash --tp 4 --context-length 524288";

/// After the engine has stopped, how long its last words get to reach the clients.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct ServeFlags {
    /// A TOML file of settings, named as the flags are
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Print the effective settings and exit, without loading anything
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    scheduling: SchedulingFlags,
    #[command(flatten)]
    peers: PeerFlags,
    #[command(flatten)]
    pub log: LogFlags,
}

pub fn run(flags: ServeFlags, settings: &Settings) -> anyhow::Result<()> {
    sglang::review(settings)?;
    let (config, guards) = (flags.scheduling.config()?, flags.http.guards()?);
    if flags.dry_run {
        return Ok(std::io::stdout().write_all(settings.to_toml().as_bytes())?);
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(flags, config, guards, settings));
    // A download or a load may still be running, and nothing needs its result.
    runtime.shutdown_background();
    result
}

async fn serve(
    flags: ServeFlags,
    config: engine::Config,
    guards: Guards,
    settings: &Settings,
) -> anyhow::Result<()> {
    let trust = flags.peers.trust()?;
    let ServeFlags { model, http, device, .. } = flags;
    let mut signals = StopSignals::new()?;
    let listener = host::listen(&http.host, http.port).await?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && guards.api_key.is_none() {
        tracing::warn!("anyone who can reach {address} can use this server: see --api-key");
    }
    let server = Server::new(guards);
    let (stop_listening, stopped) = oneshot::channel::<()>();
    let mut listening = tokio::spawn(server.clone().listen(listener, async { _ = stopped.await }));

    let to_load = model.clone();
    let loading = tokio::task::spawn_blocking(move || {
        let (dir, text) = to_load.load()?;
        let engine = Engine::start(device::start(&device, &dir)?, config, text.grammars.clone())?;
        anyhow::Ok((Arc::new(engine), text))
    });
    let (engine, text) = tokio::select! {
        loaded = loading => loaded??,
        () = signals.next() => {
            tracing::info!("stopped before the model was loaded");
            return Ok(());
        }
    };
    let settings = model.api_settings(&text, &http, settings);
    peers::accept_links(&server, trust.node.clone(), engine.clone());
    server.start_serving(Service::new(engine.clone(), text, settings));
    tracing::info!("ready at http://{address}");

    let mut failure = tokio::select! {
        () = signals.next() => None,
        why = engine.failed() => Some(why),
    };
    engine.drain();
    drop(stop_listening);
    if failure.is_none() {
        let grace = http.shutdown_grace_period_secs;
        tracing::info!("stopping: requests have {grace} s to finish, or until a second signal");
        tokio::select! {
            _ = &mut listening => {}
            () = sleep(Duration::from_secs(grace.into())) => {}
            () = signals.next() => {}
            why = engine.failed() => failure = Some(why),
        }
        tokio::select! {
            () = engine.shutdown() => tracing::info!("stopped"),
            () = signals.next() => tracing::warn!("stopped without waiting for the engine"),
        }
    }
    if !listening.is_finished() {
        _ = timeout(FAREWELL, listening).await;
    }
    failure.map_or(Ok(()), |why| Err(anyhow!("the engine has failed: {why}")))
}
