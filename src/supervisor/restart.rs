//! Keeps one worker running and known to the router.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::child::{Child, SpawnArgs};
use crate::{
    router::{Role, Router},
    server::until,
    telemetry::record::{Event, Exit},
    transport::Address,
};

/// The wait before a restart doubles between these while the worker keeps failing.
const SHORTEST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub struct Supervisor {
    spawn_args: SpawnArgs,
    role: Role,
    router: Arc<Router>,
    /// How long a worker may take to drain and to save its cache.
    timeout: Duration,
    serving: watch::Sender<bool>,
    replace: Notify,
}

impl Supervisor {
    pub fn new(spawn_args: SpawnArgs, role: Role, router: Arc<Router>, timeout: Duration) -> Self {
        let (serving, replace) = (watch::Sender::new(false), Notify::new());
        Self { spawn_args, role, router, timeout, serving, replace }
    }

    /// Resolves once the router sends the worker requests.
    pub async fn serving(&self) {
        _ = self.serving.subscribe().wait_for(|&serving| serving).await;
    }

    /// Begins to replace the worker, which counts as not serving until its successor does.
    pub fn replace(&self) {
        if self.serving.send_replace(false) {
            self.replace.notify_one();
        }
    }

    /// Runs until `stop` is sent or dropped. Fails only if the worker's first start does.
    pub async fn run(&self, mut stop: watch::Receiver<()>) -> anyhow::Result<()> {
        let mut child = None;
        let result = tokio::select! {
            result = self.keep_running(&mut child) => result,
            _ = stop.changed() => Ok(()),
        };
        if let Some(child) = child {
            child.stop(self.timeout).await;
        }
        result
    }

    async fn keep_running(&self, child: &mut Option<Child>) -> anyhow::Result<()> {
        let name = self.spawn_args.name;
        let first = self.start(child).await;
        let mut started = Ok(first.with_context(|| format!("the {name} worker did not start"))?);
        let mut backoff = SHORTEST_BACKOFF;
        loop {
            let since = Instant::now();
            let outcome = match (started, child.as_mut()) {
                (Ok(address), Some(running)) => self.route_to(running, &address).await,
                (failed, _) => failed.map(drop),
            };
            if let Some(old) = child.take() {
                old.stop(self.timeout).await;
            }
            if let Err(why) = outcome {
                backoff =
                    if since.elapsed() > LONGEST_BACKOFF { SHORTEST_BACKOFF } else { backoff };
                tracing::error!("restarting the {name} worker in {backoff:?}: {why:#}");
                let exit = Exit { role: name.into(), status: format!("{why:#}") };
                self.router.recorder.note(Event::Exited(exit));
                sleep(backoff).await;
                backoff = (2 * backoff).min(LONGEST_BACKOFF);
            }
            started = self.start(child).await;
        }
    }

    async fn start(&self, child: &mut Option<Child>) -> anyhow::Result<Address> {
        child.insert(Child::spawn(&self.spawn_args)?).ready().await
    }

    /// Has the router use the worker until it is to be replaced, or until it ends, which is an error.
    async fn route_to(&self, child: &mut Child, address: &Address) -> anyhow::Result<()> {
        self.router.add(address.clone(), self.role);
        let id = address.to_string();
        let in_use = async {
            until(|| self.router.workers().iter().any(|w| w.id == id && w.is_healthy)).await;
            self.serving.send_replace(true);
            self.replace.notified().await;
        };
        let outcome = tokio::select! {
            biased;
            () = in_use => Ok(()),
            status = child.exit() => Err(anyhow::anyhow!("it ended with {}", status?)),
        };
        self.serving.send_replace(false);
        self.router.remove(address);
        outcome
    }
}
