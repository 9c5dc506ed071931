//! Whom a process trusts, and how a worker answers its peers.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use clap::Args;
use tokio::sync::Semaphore;

use crate::{
    api::Server,
    cli::values::seconds,
    transport::{AllowList, Allowed, Folder, Node, Purpose, Secret},
    worker::RpcServer,
};

/// The most connections that may be proving themselves at once.
const MAX_HANDSHAKES: usize = 256;

#[derive(Args, Clone)]
#[command(next_help_heading = "Peers")]
pub struct PeerFlags {
    /// What routers and workers prove to each other, 16 bytes or more [default: one generated for
    /// this user on this host]
    #[arg(long, value_name = "SECRET")]
    peer_secret: Option<String>,

    /// Hosts, HOST:PORT pairs or networks that a request may name as a worker, besides this user's
    /// workers on this host
    #[arg(long, value_name = "ADDRESS", num_args = 1.., value_delimiter = ',')]
    allowed_peers: Vec<Allowed>,

    /// Count a router or a worker as lost after it has been silent for this long
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    peer_timeout: Duration,
}

pub struct Trust {
    pub node: Arc<Node>,
    pub allowed: AllowList,
    /// The secret, if no other process could find it by itself.
    pub improvised_secret: Option<String>,
}

impl PeerFlags {
    pub fn given_secret(&self) -> anyhow::Result<Option<Secret>> {
        self.peer_secret.as_deref().map(Secret::new).transpose().context("cannot use --peer-secret")
    }

    pub fn trust(&self) -> anyhow::Result<Trust> {
        let folder = crate::folders::state().map(|dir| dir.join("peers"));
        let folder = folder.context("there is no home folder").and_then(Folder::open);
        let mut improvised_secret = None;
        let stored = || folder.as_ref().map_err(|error| anyhow!("{error:#}"))?.secret();
        let secret = match self.given_secret()? {
            Some(secret) => secret,
            // A worker on its own needs no peer, and `weir up` tells its own.
            None => stored().or_else(|error| {
                tracing::warn!("peers that are started separately need --peer-secret: {error:#}");
                Secret::new(improvised_secret.insert(Secret::generate()))
            })?,
        };
        let allowed = AllowList { listed: self.allowed_peers.clone(), folder: folder.ok() };
        Ok(Trust { node: Node::new(secret, self.peer_timeout), allowed, improvised_secret })
    }
}

pub fn accept_links(server: &Server, node: Arc<Node>, worker: Arc<RpcServer>) {
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    server.accept_links(Box::new(move |stream, from| {
        let Ok(place) = handshakes.clone().try_acquire_owned() else { return };
        let (node, worker) = (node.clone(), worker.clone());
        tokio::spawn(async move {
            let accepted = node.accept(stream, &from.to_string()).await;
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
