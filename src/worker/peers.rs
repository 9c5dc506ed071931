//! The engine's links to other workers. A task owns each link, and the driver sees two queues.

use std::{collections::HashMap, future::ready, sync::Arc};

use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_util::StreamExt;
use tokio::runtime::Handle;

use super::driver::Command;
use crate::{
    scheduler::{
        Scheduler,
        kv_transfer::protocol::{Message, PeerId},
        prefix_cache::Bytes,
    },
    transport::{self, Link, Node, Purpose},
};

pub struct Peers {
    node: Arc<Node>,
    driver: UnboundedSender<Command>,
    /// The scheduler's window bounds what these hold.
    outboxes: HashMap<PeerId, UnboundedSender<(Message, Bytes)>>,
    /// One lasting link to each prefill worker carries all its remote prefills.
    dialled: HashMap<String, PeerId>,
    next_peer: u64,
}

impl Peers {
    pub fn new(node: Arc<Node>, driver: UnboundedSender<Command>) -> Self {
        Self { node, driver, outboxes: HashMap::new(), dialled: HashMap::new(), next_peer: 0 }
    }

    /// The link to the worker at `address`, which may be used while it is still being made.
    pub fn dial(&mut self, address: String, runtime: &Handle, scheduler: &mut Scheduler) -> PeerId {
        if let Some(&peer) = self.dialled.get(&address) {
            return peer;
        }
        let (node, target) = (self.node.clone(), address.clone());
        let link = async move { node.connect(&target, Purpose::KvTransfer).await };
        let peer = self.add(address.clone(), link, runtime, scheduler);
        self.dialled.insert(address, peer);
        peer
    }

    pub fn accept(&mut self, link: Link, runtime: &Handle, scheduler: &mut Scheduler) {
        self.add(link.peer.address.clone(), ready(Ok(link)), runtime, scheduler);
    }

    fn add(
        &mut self,
        address: String,
        link: impl Future<Output = Result<Link, transport::Error>> + Send + 'static,
        runtime: &Handle,
        scheduler: &mut Scheduler,
    ) -> PeerId {
        self.next_peer += 1;
        let (peer, driver) = (PeerId(self.next_peer), self.driver.clone());
        let report = move |command| drop(driver.unbounded_send(command));
        let (outbox, mut outgoing) = unbounded();
        self.outboxes.insert(peer, outbox);
        scheduler.handle_peer_connected(peer, address);
        runtime.spawn(async move {
            let carried: Result<(), transport::Error> = async {
                let Link { sender, mut receiver, .. } = link.await?;
                loop {
                    tokio::select! {
                        // Sending first, so that even a peer that is refused learns our terms.
                        biased;
                        next = outgoing.next() => match next {
                            Some((message, payload)) => sender.send_with(&message, payload),
                            None => return Ok(()),
                        },
                        received = receiver.recv() => {
                            let (message, payload) = received?;
                            report(Command::PeerMessage(peer, message, payload));
                        }
                    }
                }
            }
            .await;
            if let Err(error) = carried {
                report(Command::PeerLost(peer, error.to_string()));
            }
        });
        peer
    }

    /// If the link has ended, its task has reported that.
    pub fn send(&self, peer: PeerId, message: Message, payload: Bytes) {
        if let Some(outbox) = self.outboxes.get(&peer) {
            drop(outbox.unbounded_send((message, payload)));
        }
    }

    /// Closes a link once what was told has been sent.
    pub fn hang_up(&mut self, peer: PeerId) {
        self.outboxes.remove(&peer);
        self.dialled.retain(|_, dialled| *dialled != peer);
    }
}
