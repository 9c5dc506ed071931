//! The HTTP server of a worker or a router, from its first connection to its last.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet, time::timeout};

use super::{flags::HttpFlags, host, systemd};
use crate::{api::Server, request::Generate};

/// How long the last words of ended requests get to reach their clients.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Front {
    pub server: Arc<Server>,
    /// Where it listens: first at `--port`.
    pub addresses: Vec<SocketAddr>,
    closed: watch::Sender<()>,
    listeners: JoinSet<()>,
}

impl Front {
    pub async fn open(http: &HttpFlags) -> anyhow::Result<Self> {
        let guards = http.guards()?;
        let is_open = guards.api_key.is_none();
        let mut front = Self {
            server: Server::new(guards),
            addresses: Vec::new(),
            closed: watch::Sender::new(()),
            listeners: JoinSet::new(),
        };
        front.listen(&http.host, http.port).await?;
        let address = front.addresses[0];
        tracing::debug!("listening at http://{address}");
        if is_open && !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} can use this server: see --api-key");
        }
        Ok(front)
    }

    pub async fn listen(&mut self, host: &str, port: u16) -> anyhow::Result<()> {
        let (listener, mut closed) = (host::listen(host, port).await?, self.closed.subscribe());
        self.addresses.push(listener.local_addr()?);
        let stop = async move { _ = closed.changed().await };
        self.listeners.spawn(self.server.clone().listen(listener, stop));
        Ok(())
    }

    pub fn announce_ready(&self, behind: Arc<dyn Generate>) {
        systemd::ready(behind);
        tracing::info!("the console is at http://{}/", self.addresses[0]);
        tracing::info!("ready at http://{}", self.addresses[0]);
    }

    /// Takes no more connections, and waits for the requests in flight. Safe to cancel.
    pub async fn drain(&mut self) {
        self.closed.send_replace(());
        while self.listeners.join_next().await.is_some() {}
    }

    pub async fn close(mut self) {
        _ = timeout(FAREWELL, self.drain()).await;
    }
}
