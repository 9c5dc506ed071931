//! Whom a process trusts, and how a worker answers its peers.

use std::sync::Arc;

use anyhow::{Context, anyhow};

use crate::{
    api::{Pool, Server},
    config::PeerConfig,
    setting::Setting,
    transport::{AllowList, Folder, Node, Purpose, Secret},
    worker::RpcServer,
};

/// The most connections that may be proving themselves at once.
const MAX_HANDSHAKES: usize = 256;

#[derive(Clone)]
pub struct Trust {
    pub node: Arc<Node>,
    pub allowed: AllowList,
    /// The secret, if no other process could find it by itself.
    pub improvised_secret: Option<String>,
}

impl Trust {
    /// Trusts the peers of `config`, and this user's other servers on this host.
    pub fn new(config: &PeerConfig) -> anyhow::Result<Self> {
        let folder = crate::folders::state().map(|dir| dir.join("peers"));
        let folder = folder.context("there is no home folder").and_then(Folder::open);
        let mut improvised_secret = None;
        let stored = || folder.as_ref().map_err(|error| anyhow!("{error:#}"))?.secret();
        let secret = match config.secret()? {
            Some(secret) => secret,
            // A worker on its own needs no peer, and the supervisor tells its own.
            None => stored().or_else(|error| {
                let setting = Setting::PeerSecret;
                tracing::warn!("peers that are started separately need {setting}: {error:#}");
                Secret::new(improvised_secret.insert(Secret::generate()))
            })?,
        };
        let allowed = AllowList { listed: config.allowed()?, folder: folder.ok() };
        Ok(Self { node: Node::new(secret, config.peer_timeout), allowed, improvised_secret })
    }

    /// Trusts only the peers of `config`, and reads and writes no file.
    pub fn only_configured(config: &PeerConfig) -> anyhow::Result<Self> {
        let secret = config.secret()?.map_or_else(|| Secret::new(&Secret::generate()), Ok)?;
        let allowed = AllowList { listed: config.allowed()?, folder: None };
        Ok(Self { node: Node::new(secret, config.peer_timeout), allowed, improvised_secret: None })
    }
}

pub fn accept_links(server: &Server, node: Arc<Node>, worker: Arc<RpcServer>) {
    let handshakes = Pool::new(MAX_HANDSHAKES);
    server.accept_links(Box::new(move |stream, from| {
        let Some(place) = handshakes.take(from.ip(), 1) else { return };
        let (node, worker) = (node.clone(), worker.clone());
        tokio::spawn(async move {
            let peer = from.to_string();
            let accepted = tokio::select! {
                accepted = node.accept(stream, &peer) => accepted,
                () = place.evicted() => return,
            };
            drop(place);
            match accepted {
                Ok((Purpose::Requests, link)) => {
                    let why = worker.serve(link).await;
                    tracing::info!("the router at {from} has gone: {why}");
                }
                Ok((Purpose::KvTransfer, link)) => worker.engine.accept_kv_transfer(link),
                Err(error) => tracing::warn!("refused a link from {from}: {error}"),
            }
        });
    }));
}
