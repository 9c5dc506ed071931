//! Workers behind names whose addresses change, such as those of Kubernetes' headless services.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{net::lookup_host, time::sleep};

use super::{Role, Router};
use crate::transport::Address;

/// A name, and the workers that it stood for at the last look.
struct Name {
    address: Address,
    role: Role,
    workers: Vec<Address>,
    is_failing: bool,
}

struct Discovery {
    router: Arc<Router>,
    names: Vec<Name>,
}

impl Router {
    /// Makes each address of each name a worker, and drains those that vanish. Never returns.
    pub async fn discover(self: Arc<Self>, names: Vec<(Address, Role)>, interval: Duration) {
        let mut discovery = Discovery::new(self, names);
        loop {
            let look_up = |name: &Name| lookup_host(name.address.to_string());
            let answers = join_all(discovery.names.iter().map(look_up)).await;
            discovery.apply(answers.into_iter().map(|found| found.map(Iterator::collect)));
            sleep(interval).await;
        }
    }
}

impl Discovery {
    fn new(router: Arc<Router>, names: Vec<(Address, Role)>) -> Self {
        let name = |(address, role)| Name { address, role, workers: Vec::new(), is_failing: false };
        Self { router, names: names.into_iter().map(name).collect() }
    }

    fn workers(&self) -> Vec<(Address, Role)> {
        let of =
            |name: &Name| name.workers.iter().map(|at| (at.clone(), name.role)).collect::<Vec<_>>();
        self.names.iter().flat_map(of).collect()
    }

    /// Takes one answer for each name. Only changes reach the router, so a worker that an operator
    /// has removed stays removed.
    fn apply(&mut self, answers: impl Iterator<Item = io::Result<Vec<SocketAddr>>>) {
        let before = self.workers();
        for (name, answer) in self.names.iter_mut().zip(answers) {
            name.update(answer, &self.router);
        }
        let after = self.workers();
        // An address that has passed from one name to another only changes its role.
        for (gone, _) in before.iter().filter(|(old, _)| after.iter().all(|(new, _)| new != old)) {
            tracing::info!("{gone} is no longer listed");
            self.router.remove(gone);
        }
        for (address, role) in after.into_iter().filter(|worker| !before.contains(worker)) {
            self.router.add(address, role);
        }
    }
}

impl Name {
    fn update(&mut self, answer: io::Result<Vec<SocketAddr>>, router: &Router) {
        let was_failing = std::mem::replace(&mut self.is_failing, answer.is_err());
        match answer {
            Ok(mut found) => {
                // A host with an address in each family is one worker.
                let has_ipv4 = found.iter().any(SocketAddr::is_ipv4);
                found.retain(|address| address.is_ipv4() == has_ipv4);
                self.workers = found.into_iter().map(|at| self.address.resolved(at)).collect();
            }
            // A service without pods fails just as a broken resolver does. Only the links show which.
            Err(error) => {
                if !was_failing {
                    tracing::warn!("cannot look up {}: {error}", self.address);
                }
                self.workers.retain(|address| router.is_linked_to(address));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        router::{Config, connection::Connection},
        telemetry::Recorder,
        transport::{self, Node, Secret},
    };

    /// Nothing is dialled: the tasks that would do so never get to run.
    #[tokio::test]
    async fn workers_follow_their_names_and_outlast_a_broken_resolver_while_they_answer() {
        let (link, _far) = transport::pair().await;
        let node = Node::new(Secret::new(&Secret::generate()).unwrap(), Duration::from_secs(5));
        let router = Router::new(node, Config::default(), Recorder::unrecorded());
        let names = [("prefill:1", Role::Prefill), ("decode:1", Role::Decode)];
        let names = names.map(|(name, role)| (name.parse().unwrap(), role));
        let mut discovery = Discovery::new(router.clone(), names.into());
        let mut look = |answers: [Option<&[&str]>; 2]| {
            let parse = |found: &[&str]| found.iter().map(|at| at.parse().unwrap()).collect();
            let fail = || io::Error::other("no answer");
            discovery.apply(answers.into_iter().map(|found| found.map(parse).ok_or_else(fail)));
            let staying = router.workers().into_iter().filter(|worker| !worker.is_draining);
            staying
                .map(|worker| format!("{:?} {}", worker.worker_type, worker.id))
                .collect::<Vec<_>>()
        };
        let (a, b, c) = ("127.0.0.1:1", "127.0.0.2:1", "127.0.0.3:1");
        let first = look([Some(&[a, "[::1]:1"]), Some(&[b])]);
        assert_eq!(first, [format!("Prefill {a}"), format!("Decode {b}")]);
        assert_eq!(look([None, Some(&[a, c])]), [format!("Decode {a}"), format!("Decode {c}")]);

        router.state().members.values_mut().last().unwrap().contact =
            Ok(Connection::new(link.sender, 0));
        assert_eq!(look([None, None]), [format!("Decode {c}")]);
    }
}
