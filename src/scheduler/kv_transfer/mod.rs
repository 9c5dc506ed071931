//! The prefill/decode KV transfer, on both sides: opening and ending jobs. `stream` moves their state,
//! and [`protocol`](crate::scheduler::kv_transfer::protocol) shows the conversation.
//!
//! A job is an ordinary sequence that generates nothing. It cannot start until its owner holds a
//! slot and memory, so a prefill worker never holds either for an owner that is still queueing.
//! Whatever goes wrong, the owner preempts its sequence, which keeps the pages that have arrived, and
//! prefills the rest itself.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod peers;
pub mod protocol;
mod stream;

use std::{collections::VecDeque, sync::Arc, time::Duration};

pub use self::{peers::Peers, stream::Transfer};
use super::{Action, Scheduler, running::Stage};
use crate::{
    executor::SlotId,
    request::{Cause, Ending, Request},
    scheduler::{
        kv_transfer::protocol::{Message, Opening, PeerId, Piece, RemotePrefillId},
        prefix_cache::{Bytes, Fate},
        queue::Place,
        sequence::Sequence,
    },
};

#[derive(Clone, Copy, Debug)]
pub struct KvTransferConfig {
    /// A prompt with no more uncached tokens than this is prefilled by its owner.
    pub local_prefill_tokens: u32,
    /// A peer that has jobs and shows no progress for this long is dropped.
    pub peer_timeout: Duration,
    /// A started job that delivers nothing for this long is ended, however well its peer is.
    pub remote_prefill_timeout: Duration,
}

impl Default for KvTransferConfig {
    fn default() -> Self {
        let (peer_timeout, remote_prefill_timeout) =
            (Duration::from_secs(60), Duration::from_secs(300));
        Self { local_prefill_tokens: 0, peer_timeout, remote_prefill_timeout }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The owner waits for `Accepted`.
    Opening,
    /// The owner waits for its slot and its cached prefix.
    Accepted,
    /// The owner takes in pieces, and has done since this time.
    Started(Duration),
    /// The owner has everything. The job stays open until the first logits show it to be sound.
    Delivered,
    /// The prefill worker waits for `Start`.
    Offered,
    /// The prefill worker may run. It has yet to ask for any of the owner's pages.
    Cleared {
        owner_pages: u32,
    },
    Working,
}

/// A sequence's half of a job.
pub struct KvTransfer {
    peer: PeerId,
    job: RemotePrefillId,
    phase: Phase,
    outbound: Option<stream::Outbound>,
    /// Pieces that wait for device memory.
    inbox: VecDeque<(Piece, Bytes)>,
}

impl KvTransfer {
    fn new(peer: PeerId, job: RemotePrefillId, phase: Phase) -> Box<Self> {
        Box::new(Self { peer, job, phase, outbound: None, inbox: VecDeque::new() })
    }

    fn is_owner(&self) -> bool {
        !matches!(self.phase, Phase::Offered | Phase::Cleared { .. } | Phase::Working)
    }

    /// Whether the sequence must stay in the queue until the peer has spoken.
    pub fn awaits_peer(&self) -> bool {
        matches!(self.phase, Phase::Opening | Phase::Offered)
    }
}

impl Sequence {
    /// Whether another worker computes its prompt.
    pub(super) fn is_prefilled_elsewhere(&self) -> bool {
        self.kv_transfer.as_ref().is_some_and(|kv_transfer| kv_transfer.is_owner())
    }
}

/// Where a sequence is.
#[derive(Clone, Copy)]
enum Seat {
    Queued(Place),
    Running(SlotId),
}

impl Scheduler {
    /// Whether a request with `uncached_tokens` to compute is worth a job.
    pub(super) fn should_hand_off(&self, sequence: &Sequence, uncached_tokens: u32) -> bool {
        // Scores come from the rows' logits, which do not travel.
        uncached_tokens > self.kv_transfer.local_prefill_tokens
            && sequence.len() > 1
            && !sequence.owes_scores()
            && sequence.stop_cause().is_none()
    }

    pub(super) fn open_job(&mut self, peer: PeerId, sequence: &mut Sequence) {
        let job = RemotePrefillId(sequence.id.0);
        let opening = Opening {
            name: sequence.record.name.clone(),
            cache_salt: sequence.cache_salt.clone(),
            priority: sequence.priority,
            client: sequence.client,
        };
        let tokens = sequence.tokens().iter().flat_map(|token| token.to_le_bytes()).collect();
        self.actions.push_back(Action::SendToPeer(
            peer,
            Message::Open(job, opening),
            Arc::new(tokens),
        ));
        self.peers.job_opened(peer, self.now);
        sequence.kv_transfer = Some(KvTransfer::new(peer, job, Phase::Opening));
    }

    fn send(&mut self, peer: PeerId, message: Message) {
        if self.peers.contains(peer) {
            self.actions.push_back(Action::SendToPeer(peer, message, Bytes::default()));
        }
    }

    fn take_job(&mut self, peer: PeerId, job: RemotePrefillId, opening: Opening, tokens: &[u8]) {
        let Opening { name: id, cache_salt, priority, client } = opening;
        let prompt = tokens.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
        let request = Request { id, prompt, cache_salt, priority, client, ..Request::default() };
        let admitted = match self.is_draining {
            true => Err(Ending::new(Cause::ShuttingDown, "the prefill worker is stopping")),
            false => Sequence::new(request, &self.layout, &|_| Err("a job has no grammar".into())),
        };
        let admitted = admitted.and_then(|mut sequence| {
            sequence.kv_transfer = Some(KvTransfer::new(peer, job, Phase::Offered));
            sequence.record.is_remote_prefill = true;
            self.try_admit(self.now, sequence, None)
        });
        match admitted {
            Ok(_) => {
                self.peers.job_opened(peer, self.now);
                self.send(peer, Message::Accepted(job));
            }
            Err(refusal) => self.send(peer, Message::End(job, refusal)),
        }
    }

    fn seats(&self, wanted: impl Fn(&KvTransfer) -> bool) -> impl Iterator<Item = Seat> {
        let running = self.slots.iter().map(|(slot, r)| (Seat::Running(slot), &r.sequence));
        let queued = self.queue.iter().map(|(&place, w)| (Seat::Queued(place), &w.sequence));
        let matches =
            move |sequence: &Sequence| sequence.kv_transfer.as_deref().is_some_and(&wanted);
        running.chain(queued).filter(move |(_, sequence)| matches(sequence)).map(|(seat, _)| seat)
    }

    fn sequence_at(&mut self, seat: Seat) -> &mut Sequence {
        match seat {
            Seat::Queued(place) => &mut self.queue.get_mut(place).sequence,
            Seat::Running(slot) => &mut self.slots[slot].sequence,
        }
    }

    /// Acts on a message about a job. One about a job that has ended here is dropped.
    fn job_message(
        &mut self,
        peer: PeerId,
        job: RemotePrefillId,
        message: Message,
        payload: Vec<u8>,
    ) -> Result<(), String> {
        let seat =
            self.seats(|kv_transfer| kv_transfer.peer == peer && kv_transfer.job == job).next();
        if let Message::Piece(_, piece) = message {
            return self.piece_arrived(peer, seat, piece, Arc::new(payload));
        }
        let Some(seat) = seat else { return Ok(()) };
        let page_tokens = self.layout.page_tokens;
        let sequence = self.sequence_at(seat);
        let (id, rows) = (sequence.id, sequence.len() - 1);
        let kv_transfer = sequence.kv_transfer.as_mut().expect("it was found by its job");
        match (message, kv_transfer.phase, seat) {
            (Message::End(_, ending), ..) => self.job_ended_by_peer(seat, ending),
            (Message::Accepted(_), Phase::Opening, _) => {
                kv_transfer.phase = Phase::Accepted;
                self.actions.push_back(Action::Admitted(id));
            }
            (Message::Start { pages, .. }, Phase::Offered, _) if pages <= rows / page_tokens => {
                kv_transfer.phase = Phase::Cleared { owner_pages: pages };
                kv_transfer.outbound = Some(stream::Outbound::new(pages, rows));
            }
            (Message::Fetch { first_page, .. }, Phase::Started(_), Seat::Running(slot)) => {
                // No piece has come yet, so this is the length that `Start` gave.
                let end = self.slots[slot].computed;
                if first_page >= end / page_tokens {
                    return Err("it asked for pages that were not offered".into());
                }
                self.slots[slot].kv_transfer().outbound =
                    Some(stream::Outbound::new(first_page, end));
            }
            _ => return Err("it sent a message out of turn".into()),
        }
        self.should_review_queue = true;
        Ok(())
    }

    /// The sequence in `slot` has its cached prefix on the device. Returns whether it must now wait
    /// for its peer's pieces, and not compute.
    pub(super) fn begin_receiving(&mut self, slot: SlotId) -> bool {
        let running = &mut self.slots[slot];
        let pages = running.computed / self.layout.page_tokens;
        let Some(kv_transfer) = &mut running.sequence.kv_transfer else { return false };
        let KvTransfer { peer, job, phase, .. } = **kv_transfer;
        kv_transfer.phase =
            if kv_transfer.is_owner() { Phase::Started(self.now) } else { Phase::Working };
        let message = match phase {
            Phase::Accepted => Message::Start { job, pages },
            // What is fetched is resumed from the cache.
            Phase::Cleared { owner_pages } if owner_pages > pages && self.cache.is_enabled() => {
                Message::Fetch { job, first_page: pages }
            }
            _ => return false,
        };
        running.stage = Stage::Receiving;
        self.send(peer, message);
        true
    }

    /// Ends this side's part in a job, and tells the peer why unless it knows.
    pub(super) fn close_job(
        &mut self,
        kv_transfer: Option<Box<KvTransfer>>,
        ending: Option<&Ending>,
    ) {
        let Some(mut kv_transfer) = kv_transfer else { return };
        self.discard_pieces(&mut kv_transfer);
        self.peers.job_closed(kv_transfer.peer);
        if let Some(ending) = ending {
            self.send(kv_transfer.peer, Message::End(kv_transfer.job, ending.clone()));
        }
    }

    /// A job outlives its preempting. An owner that has started gives the job up, since pieces would
    /// have nowhere to go.
    pub(super) fn preempt_job(&mut self, sequence: &mut Sequence) {
        let has_started = |kv_transfer: &mut Box<KvTransfer>| {
            self.discard_pieces(kv_transfer);
            matches!(kv_transfer.phase, Phase::Started(_) | Phase::Delivered)
        };
        let given_up = sequence.kv_transfer.take_if(has_started);
        self.close_job(given_up, Some(&Ending::new(Cause::Aborted, "its owner ran out of memory")));
    }

    fn job_ended_by_peer(&mut self, seat: Seat, ending: Ending) {
        let kv_transfer =
            self.sequence_at(seat).kv_transfer.take().expect("it was found by its job");
        let (peer, phase, is_owner) = (kv_transfer.peer, kv_transfer.phase, kv_transfer.is_owner());
        self.close_job(Some(kv_transfer), None);
        // Prefilling here what the prefill worker has no room for would only move the overload.
        let is_refused = phase == Phase::Opening && ending.cause == Cause::Overloaded;
        if is_refused || !is_owner {
            let poisoned = ending.cause == Cause::NonFiniteLogits;
            return match seat {
                Seat::Queued(place) => self.end_waiting(place, ending),
                Seat::Running(slot) => {
                    self.end(slot, ending, if poisoned { Fate::Poisoned } else { Fate::Finished });
                    self.release_if_done(slot);
                }
            };
        }
        if phase != Phase::Delivered {
            let (id, address) =
                (self.sequence_at(seat).record.name.clone(), self.peers.address(peer));
            let (cause, detail) = (ending.cause.name(), ending.detail);
            tracing::warn!(id, cause, detail, "the hand-off to {address} failed; prefilling here");
            if matches!(ending.cause, Cause::WorkerLost | Cause::Aborted) {
                self.totals.failed_kv_transfers += 1;
                self.totals.kv_transfer_failure = format!("{address}: {detail}");
            }
            self.prefill_locally(seat, phase);
        }
    }

    fn prefill_locally(&mut self, seat: Seat, phase: Phase) {
        match seat {
            Seat::Queued(place) => {
                let sequence = self.queue.remove(place);
                let (id, uncached_tokens) = (sequence.id, self.estimate_uncached(&sequence));
                self.queue.insert(place, sequence, uncached_tokens);
                self.actions.extend((phase == Phase::Opening).then_some(Action::Admitted(id)));
                self.should_review_queue = true;
            }
            Seat::Running(slot) => {
                self.slots[slot].stage = Stage::Preempting;
                self.release_if_done(slot);
            }
        }
    }
}
