//! A worker whose model is loaded, with its API and its answers to peers.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::{
    Front, Trust, accept_links,
    description::{ApiDefaults, Description},
    until,
};
use crate::{
    api::{self, Service},
    config::WorkerConfig,
    request::Generate,
    rpc::Model,
    telemetry::Recorder,
    transport::Node,
    worker::{self, Engine, RpcServer, Start, Started},
};

pub struct Loaded {
    pub engine: Arc<Engine>,
    pub service: Arc<Service>,
    rpc_server: Arc<RpcServer>,
    node: Arc<Node>,
}

impl Loaded {
    /// Loads on a blocking thread, which goes on if this is cancelled. `/server_info` shows
    /// `settings`.
    pub async fn load(
        config: &WorkerConfig,
        settings: Map<String, Value>,
        how: Start,
        trust: &Trust,
        recorder: Arc<Recorder>,
    ) -> anyhow::Result<Self> {
        let (config, Trust { node, allowed, .. }) = (config.clone(), trust.clone());
        let load = move || {
            let Started { engine, text, files } =
                worker::start(&config, how, node.clone(), recorder.clone())?;
            let rpc_server = Arc::new(RpcServer {
                engine: engine.clone(),
                model: Model::of(engine.layout(), config.identity()),
                description: Arc::new(Description::encode(&config.model, &files)?),
            });
            let settings = api::Settings {
                flags: settings,
                allowed_peers: allowed,
                is_prefill: config.disaggregation.is_prefill(),
                ..ApiDefaults::of(&config.model).api_settings(&text, &config.http)
            };
            let service = Service::new(engine.clone(), text, settings).recorded_by(recorder);
            Ok(Self { engine, service: Arc::new(service), rpc_server, node })
        };
        tokio::task::spawn_blocking(load).await?
    }

    /// Has `front` answer clients and peers, instead of saying that the model is loading.
    pub fn serve_on(&self, front: &Front) {
        accept_links(&front.server, self.node.clone(), self.rpc_server.clone());
        front.server.start_serving(self.service.clone());
    }

    /// Resolves when no request is left, including those of peers, which have no HTTP connection.
    pub async fn idle(&self) {
        until(|| {
            let status = self.engine.status();
            status.running_requests + status.queued_requests == 0
        })
        .await;
    }
}
