//! Links to other workers: pairing, the bound on bytes in flight, and their leases.

use std::{collections::BTreeMap, time::Duration};

use super::{Phase, Seat};
use crate::{
    executor::Part,
    request::{Cause, Ending},
    scheduler::{
        Action, Scheduler,
        kv_transfer::protocol::{Message, PeerId, Terms},
    },
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The most bytes of pieces that may be on their way over a link in one direction, from the start
/// of their export to the end of their import. An export waits for the steps before it, so this is
/// also about what a busy worker can send during one step.
const WINDOW_BYTES: u64 = 256 << 20;

struct Peer {
    address: String,
    /// `None` until it has said hello.
    terms: Option<Terms>,
    jobs: usize,
    /// When it last spoke, or was given a job after having none.
    heard_at: Duration,
    outbound_bytes: u64,
    inbound_bytes: u64,
}

#[derive(Default)]
pub struct Peers {
    peers: BTreeMap<PeerId, Peer>,
    last_heartbeat_at: Duration,
}

/// Adds a piece to the bytes in flight, if they stay within the window or it is alone.
fn fits(in_flight: &mut u64, bytes: u64) -> bool {
    let fits = *in_flight == 0 || *in_flight + bytes <= WINDOW_BYTES;
    *in_flight += if fits { bytes } else { 0 };
    fits
}

impl Peers {
    pub fn contains(&self, peer: PeerId) -> bool {
        self.peers.contains_key(&peer)
    }

    pub fn have_jobs(&self) -> bool {
        self.peers.values().any(|peer| peer.jobs > 0)
    }

    pub fn next_heartbeat(&self) -> Option<Duration> {
        self.have_jobs().then_some(self.last_heartbeat_at + HEARTBEAT)
    }

    /// Of the peers with which there are jobs.
    pub fn longest_silence(&self, now: Duration) -> Duration {
        let busy = self.peers.values().filter(|peer| peer.jobs > 0);
        busy.map(|peer| now.saturating_sub(peer.heard_at)).max().unwrap_or_default()
    }

    pub(super) fn address(&self, peer: PeerId) -> &str {
        &self.peers[&peer].address
    }

    /// The size in which `peer` takes a part.
    pub(super) fn bytes_of(&self, peer: PeerId, part: Part) -> u64 {
        self.peers[&peer].terms.as_ref().expect("it has asked for pieces").bytes_of(part)
    }

    fn get(&mut self, peer: PeerId) -> &mut Peer {
        self.peers.get_mut(&peer).expect("a job ends with its link")
    }

    pub(super) fn job_opened(&mut self, peer: PeerId, now: Duration) {
        let peer = self.get(peer);
        if peer.jobs == 0 {
            peer.heard_at = now;
        }
        peer.jobs += 1;
    }

    pub(super) fn job_closed(&mut self, peer: PeerId) {
        self.get(peer).jobs -= 1;
    }

    pub(super) fn may_send(&mut self, peer: PeerId, bytes: u64) -> bool {
        fits(&mut self.get(peer).outbound_bytes, bytes)
    }

    pub(super) fn may_receive(&mut self, peer: PeerId, bytes: u64) -> bool {
        bytes == 0 || fits(&mut self.get(peer).inbound_bytes, bytes)
    }

    /// Bytes that were taken by the peer, or will not be sent after all.
    pub(super) fn free_outbound(&mut self, peer: PeerId, bytes: u64) {
        if let Some(peer) = self.peers.get_mut(&peer) {
            peer.outbound_bytes = peer.outbound_bytes.saturating_sub(bytes);
        }
    }

    #[cfg(test)]
    pub fn are_quiet(&self) -> bool {
        self.peers
            .values()
            .all(|peer| (peer.jobs, peer.outbound_bytes, peer.inbound_bytes) == (0, 0, 0))
    }
}

impl Scheduler {
    /// A link has been made, or is being made and holds messages until it is.
    pub fn handle_peer_connected(&mut self, peer: PeerId, address: String) {
        let (heard_at, terms) = (self.now, None);
        let state = Peer { address, terms, jobs: 0, heard_at, outbound_bytes: 0, inbound_bytes: 0 };
        self.peers.peers.insert(peer, state);
        self.send(peer, Message::Hello(Terms::of(&self.layout)));
    }

    /// Ends every job on a link, and the link. One that has ended already is left alone.
    pub fn handle_peer_lost(&mut self, peer: PeerId, why: &str) {
        if !self.peers.contains(peer) {
            return;
        }
        while let Some(seat) = { self.seats(|kv_transfer| kv_transfer.peer == peer).next() } {
            self.job_ended_by_peer(seat, Ending::new(Cause::WorkerLost, why));
        }
        self.peers.peers.remove(&peer);
        self.actions.push_back(Action::Disconnect(peer));
    }

    pub fn handle_peer_message(
        &mut self,
        now: Duration,
        peer: PeerId,
        message: Message,
        payload: Vec<u8>,
    ) {
        self.now = now;
        let Some(state) = self.peers.peers.get_mut(&peer) else { return };
        state.heard_at = now;
        let understood = match message {
            Message::Hello(terms) => {
                let agreed = Terms::of(&self.layout).check(state.terms.insert(terms));
                agreed.inspect_err(|why| tracing::warn!(peer = state.address, "{why}"))
            }
            _ if state.terms.is_none() => Err("it did not say what it serves".into()),
            Message::Heartbeat => return,
            Message::Taken { bytes } => return self.peers.free_outbound(peer, bytes),
            Message::Open(job, opening) => return self.take_job(peer, job, opening, &payload),
            Message::Accepted(job)
            | Message::Start { job, .. }
            | Message::Fetch { job, .. }
            | Message::Piece(job, _)
            | Message::End(job, _) => self.job_message(peer, job, message, payload),
        };
        if let Err(why) = understood {
            self.handle_peer_lost(peer, &why);
        }
    }

    /// A piece has been imported or dropped, so the peer may send another.
    pub(super) fn acknowledge(&mut self, peer: PeerId, bytes: u64) {
        if let Some(state) = self.peers.peers.get_mut(&peer).filter(|_| bytes > 0) {
            state.inbound_bytes -= bytes;
            self.send(peer, Message::Taken { bytes });
        }
    }

    /// Renews this worker's leases, and ends those that have run out.
    pub(in crate::scheduler) fn heartbeat(&mut self) {
        if self.peers.next_heartbeat().is_none_or(|due| self.now < due) {
            return;
        }
        let is_well = self.in_flight.is_empty() || self.last_step_at > self.peers.last_heartbeat_at;
        self.peers.last_heartbeat_at = self.now;
        let (now, config) = (self.now, self.kv_transfer);
        let busy = self.peers.peers.iter().filter(|(_, peer)| peer.jobs > 0);
        for (peer, silence) in busy.map(|(&id, peer)| (id, now - peer.heard_at)).collect::<Vec<_>>()
        {
            if silence > config.peer_timeout {
                self.handle_peer_lost(
                    peer,
                    &format!("it made no progress for {:?}", config.peer_timeout),
                );
            } else if is_well {
                self.send(peer, Message::Heartbeat);
            }
        }
        let is_stalled =
            |phase| matches!(phase, Phase::Started(at) if now - at > config.remote_prefill_timeout);
        while let Some(Seat::Running(slot)) =
            { self.seats(|kv_transfer| is_stalled(kv_transfer.phase)).next() }
        {
            let ending = Ending::new(
                Cause::Aborted,
                format!("no page came for {:?}", config.remote_prefill_timeout),
            );
            let (peer, job) =
                (self.slots[slot].kv_transfer().peer, self.slots[slot].kv_transfer().job);
            self.send(peer, Message::End(job, ending.clone()));
            self.job_ended_by_peer(Seat::Running(slot), ending);
        }
    }
}
