//! The engine's links to other workers. A task owns each link, and the driver sees two queues.

use std::{collections::HashMap, sync::Arc};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use tokio::runtime::Handle;

use super::driver::Command;
use crate::{
    scheduler::{
        Scheduler,
        kv_transfer::protocol::{Message, PeerId},
        prefix_cache::Bytes,
    },
    transport::{self, Dialler, Link, Node, Purpose},
};

pub struct Peers {
    dialler: Arc<Dialler>,
    driver: UnboundedSender<Command>,
    /// The scheduler's window bounds what these hold.
    outboxes: HashMap<PeerId, UnboundedSender<(Message, Bytes)>>,
    /// One lasting link to each prefill worker carries all its remote prefills.
    dialled: HashMap<String, PeerId>,
    next_peer: u64,
}

impl Peers {
    pub fn new(node: Arc<Node>, driver: UnboundedSender<Command>) -> Self {
        let dialler = Dialler::new(node, Purpose::KvTransfer);
        Self { dialler, driver, outboxes: HashMap::new(), dialled: HashMap::new(), next_peer: 0 }
    }

    /// The link to the worker at `address`, which may be used while it is still being made.
    pub fn dial(&mut self, address: String, runtime: &Handle, scheduler: &mut Scheduler) -> PeerId {
        if let Some(&peer) = self.dialled.get(&address) {
            return peer;
        }
        let (dialler, target) = (self.dialler.clone(), address.clone());
        let mut carrier = self.add(address.clone(), scheduler);
        let peer = carrier.peer;
        runtime.spawn(async move {
            let carried = async { carrier.carry(dialler.connect(&target).await?).await }.await;
            carrier.finish(carried.inspect_err(|error| dialler.note_failure(&target, error)));
        });
        self.dialled.insert(address, peer);
        peer
    }

    pub fn accept(&mut self, link: Link, runtime: &Handle, scheduler: &mut Scheduler) {
        let mut carrier = self.add(link.peer.address.clone(), scheduler);
        runtime.spawn(async move {
            let carried = carrier.carry(link).await;
            carrier.finish(carried);
        });
    }

    fn add(&mut self, address: String, scheduler: &mut Scheduler) -> Carrier {
        self.next_peer += 1;
        let (peer, (outbox, outgoing)) = (PeerId(self.next_peer), unbounded());
        self.outboxes.insert(peer, outbox);
        scheduler.handle_peer_connected(peer, address);
        Carrier { peer, outgoing, driver: self.driver.clone() }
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

/// The task's side of one peer's queues.
struct Carrier {
    peer: PeerId,
    outgoing: UnboundedReceiver<(Message, Bytes)>,
    driver: UnboundedSender<Command>,
}

impl Carrier {
    /// Passes messages each way, until the driver hangs up or the link fails.
    async fn carry(&mut self, link: Link) -> Result<(), transport::Error> {
        let Link { sender, mut receiver, .. } = link;
        loop {
            tokio::select! {
                // Sending first, so that even a peer that is refused learns our terms.
                biased;
                next = self.outgoing.next() => match next {
                    Some((message, payload)) => sender.send_with(&message, payload),
                    None => return Ok(()),
                },
                received = receiver.recv() => {
                    let (message, payload) = received?;
                    _ = self.driver.unbounded_send(Command::PeerMessage(self.peer, message, payload));
                }
            }
        }
    }

    fn finish(self, carried: Result<(), transport::Error>) {
        if let Err(error) = carried {
            _ = self.driver.unbounded_send(Command::PeerLost(self.peer, error.to_string()));
        }
    }
}
