//! Dials for requests that wait on the outcome.
//!
//! A closed port refuses at once, but across a partition each dial takes the whole timeout. Once a
//! peer has been found unreachable, dials to it fail at once, and a task finds out when it is back.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{Error, Link, Node, Purpose};

const REDIAL_AFTER: Duration = Duration::from_millis(250);
/// An unreachable peer that no request has wanted for this long may have gone for good.
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// Each outage holds a task and a socket, and requests may name any port of an allowed host.
const MAX_OUTAGES: usize = 64;

pub struct Dialler {
    node: Arc<Node>,
    purpose: Purpose,
    outages: Mutex<HashMap<String, Outage>>,
}

struct Outage {
    cause: Error,
    wanted_at: Instant,
}

impl Dialler {
    pub fn new(node: Arc<Node>, purpose: Purpose) -> Arc<Self> {
        Arc::new(Self { node, purpose, outages: Mutex::default() })
    }

    fn outages(&self) -> MutexGuard<'_, HashMap<String, Outage>> {
        self.outages.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn connect(&self, address: &str) -> Result<Link, Error> {
        if let Some(outage) = self.outages().get_mut(address) {
            outage.wanted_at = Instant::now();
            return Err(outage.cause.clone());
        }
        self.node.connect(address, self.purpose).await
    }

    /// Takes the reason for which a dial failed or a link ended.
    pub fn note_failure(self: &Arc<Self>, address: &str, cause: &Error) {
        let mut outages = self.outages();
        if cause.is_unreachable()
            && outages.len() < MAX_OUTAGES
            && let Entry::Vacant(entry) = outages.entry(address.into())
        {
            tracing::warn!("cannot reach the worker at {address}: {cause}");
            entry.insert(Outage { cause: cause.clone(), wanted_at: Instant::now() });
            tokio::spawn(watch(Arc::downgrade(self), address.into()));
        }
    }

    async fn outage_lasts(&self, address: &str) -> bool {
        let dialled = self.node.connect(address, self.purpose).await;
        let mut outages = self.outages();
        let lasts = dialled.is_err_and(|cause| cause.is_unreachable())
            && outages[address].wanted_at.elapsed() < FORGET_AFTER;
        if !lasts {
            outages.remove(address);
        }
        lasts
    }
}

async fn watch(dialler: Weak<Dialler>, address: String) {
    while let Some(dialler) = dialler.upgrade()
        && dialler.outage_lasts(&address).await
    {
        sleep(REDIAL_AFTER).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::{TcpListener, TcpStream},
        time::timeout,
    };

    use super::*;
    use crate::transport::Secret;

    async fn answer(node: Arc<Node>, socket: TcpStream) -> Result<(), Error> {
        let mut lines = BufReader::new(socket).lines();
        while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
        let mut socket = lines.into_inner();
        socket.write_all(b"HTTP/1.1 101 Switching Protocols\r\n\r\n").await?;
        node.accept(socket, "").await.map(drop)
    }

    #[tokio::test]
    async fn no_dial_waits_for_a_peer_that_is_silent_and_it_is_used_again_once_it_answers() {
        let patience = Duration::from_millis(300);
        let node = Node::new(Secret::new(&Secret::generate()).unwrap(), patience);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let dialler = Dialler::new(node.clone(), Purpose::KvTransfer);

        dialler.note_failure(&address, &Error::Closed);
        let silence = dialler.connect(&address).await.err().unwrap();
        assert_eq!(silence, Error::Silent(patience));
        dialler.note_failure(&address, &silence);
        assert_eq!(dialler.connect(&address).now_or_never().unwrap().err(), Some(silence));

        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(answer(node.clone(), socket));
            }
        });
        let recovery = async {
            while dialler.connect(&address).await.is_err() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(Duration::from_secs(120), recovery).await.expect("the peer is never dialled again");
    }

    /// The test never yields, so nothing is dialled.
    #[tokio::test]
    async fn requests_that_name_ever_new_peers_leave_a_bounded_number_of_tasks() {
        let node = Node::new(Secret::new(&Secret::generate()).unwrap(), REDIAL_AFTER);
        let dialler = Dialler::new(node, Purpose::KvTransfer);
        for peer in 0..1000 {
            dialler.note_failure(&format!("peer {peer}"), &Error::Silent(REDIAL_AFTER));
        }
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        assert_eq!((dialler.outages().len(), tasks), (MAX_OUTAGES, MAX_OUTAGES));
    }
}
