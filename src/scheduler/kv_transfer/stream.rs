//! Moving a job's state, in either direction, between one lease and another.
//!
//! Only the receiver names the memory that a piece goes to, and it takes that from the lease of the
//! sequence that owns the job. Each copy counts as work in flight for its slot, so the memory
//! outlives the copy whatever becomes of the job.

use std::sync::Arc;

use super::{KvTransfer, Phase, Seat};
use crate::{
    executor::{Done, Layout, Part, SlotId, Work},
    scheduler::{
        Action, InFlight, Scheduler,
        kv_transfer::protocol::{Message, PeerId, Piece},
        prefix_cache::{Bytes, Purpose, Shortage},
        running::{Running, Stage},
    },
};

/// What is left to send.
#[derive(Clone, Copy)]
pub struct Outbound {
    next_page: u32,
    /// The first page whose snapshot, if it has one, has yet to be sent.
    next_snapshot: u32,
    /// In tokens.
    end: u32,
}

impl Outbound {
    pub fn new(next_page: u32, end: u32) -> Self {
        Self { next_page, next_snapshot: next_page, end }
    }
}

/// A copy between the device and a link.
pub struct Transfer {
    slot: SlotId,
    peer: PeerId,
    piece: Piece,
    part: Part,
    /// Its size on the link.
    size: u64,
    is_import: bool,
}

impl Running {
    pub(super) fn kv_transfer(&mut self) -> &mut KvTransfer {
        self.sequence.kv_transfer.as_mut().expect("a sequence with a job")
    }

    fn outbound(&self) -> Option<Outbound> {
        // A job that is fetching has pages but no slot to go with them.
        let sends_while = if self.sequence.record.is_remote_prefill {
            Stage::Computing
        } else {
            Stage::Receiving
        };
        self.sequence.kv_transfer.as_ref().filter(|_| self.stage == sends_while)?.outbound
    }
}

impl Scheduler {
    /// Starts every copy that a job is ready for.
    pub(in crate::scheduler) fn move_pieces(&mut self) {
        if !self.peers.have_jobs() {
            return;
        }
        for slot in self.slots.select(|running| running.stage == Stage::Receiving) {
            while self.slots[slot].stage == Stage::Receiving && self.import_next(slot) {}
            self.release_if_done(slot);
        }
        // Shortest first, so that a long prefix does not keep the link to itself.
        let mut sending = self.slots.select(|running| running.outbound().is_some());
        let pages_left = |out: Outbound| out.end.div_ceil(self.layout.page_tokens) - out.next_page;
        sending.sort_by_key(|&slot| self.slots[slot].outbound().map(pages_left));
        for slot in sending {
            while let Some(outbound) = self.slots[slot].outbound()
                && self.export_next(slot, outbound)
            {}
        }
    }

    /// Returns whether the stream moved on.
    ///
    /// A page is exported straight behind the step that fills it, so it travels during the next one.
    /// A snapshot can be pinned only once it has been taken, and later pages do not wait for that.
    fn export_next(&mut self, slot: SlotId, mut outbound: Outbound) -> bool {
        let page_tokens = self.layout.page_tokens;
        let running = &mut self.slots[slot];
        let Outbound { next_page, next_snapshot, end } = outbound;
        let (sent, boundary) = (next_page * page_tokens, (next_snapshot + 1) * page_tokens);
        let owes_snapshot = self.cache.needs_snapshots() && boundary <= sent.min(end);
        let is_settled = running.computed >= boundary && !running.cuts.contains_key(&boundary);
        let (piece, part) = if owes_snapshot && is_settled {
            outbound.next_snapshot += 1;
            let key = &running.sequence.keys()[next_snapshot as usize];
            let is_last = boundary + page_tokens > end;
            let snapshot = self.cache.hold_snapshot(&mut running.lease, key, is_last);
            (Piece::Snapshot(next_snapshot + 1), snapshot.map(Part::Snapshot))
        } else if sent < end {
            if running.planned < end.min(sent + page_tokens) {
                return false;
            }
            outbound.next_page += 1;
            (Piece::Page(next_page), Some(Part::Page(running.lease.table()[next_page as usize])))
        } else {
            let carries_slot =
                running.sequence.record.is_remote_prefill && self.layout.slot_bytes > 0;
            // A slot that came whole from the cache must have been restored, and an empty piece
            // must not overtake a copy.
            let is_restoring =
                |(_, work): &(_, InFlight)| matches!(*work, InFlight::Restore(to) if to == slot);
            let is_busy = if carries_slot {
                self.in_flight.iter().any(is_restoring)
            } else {
                running.in_flight > 0
            };
            if is_busy || owes_snapshot || running.planned < end {
                return false;
            }
            (Piece::Last, carries_slot.then_some(Part::Slot { slot, tokens: end }))
        };

        let KvTransfer { peer, job, .. } = *running.kv_transfer();
        let size = part.map_or(0, |part| self.peers.bytes_of(peer, part));
        if part.is_some() && !self.peers.may_send(peer, size) {
            return false;
        }
        running.kv_transfer().outbound = (piece != Piece::Last).then_some(outbound);
        match part {
            Some(part) => self.submit_transfer(
                Work::Export(vec![part]),
                Transfer { slot, peer, piece, part, size, is_import: false },
            ),
            None if piece == Piece::Last => self.send(peer, Message::Piece(job, piece)),
            None => {}
        }
        true
    }

    fn submit_transfer(&mut self, work: Work, transfer: Transfer) {
        let ticket = self.new_ticket();
        self.slots[transfer.slot].in_flight += 1;
        self.transfers.push_back((ticket, transfer));
        self.actions.push_back(Action::Submit(ticket, work));
    }

    /// Checks that a piece is the next of its stream, and queues it for import.
    pub(super) fn piece_arrived(
        &mut self,
        peer: PeerId,
        seat: Option<Seat>,
        piece: Piece,
        bytes: Bytes,
    ) -> Result<(), String> {
        let size = bytes.len() as u64;
        if !self.peers.may_receive(peer, size) {
            return Err("it sent more than it was allowed".into());
        }
        let running = match seat {
            Some(Seat::Running(slot)) if self.slots[slot].stage == Stage::Receiving => {
                &mut self.slots[slot]
            }
            _ => {
                self.acknowledge(peer, size);
                return Ok(());
            }
        };
        let (rows, is_owner) =
            (running.sequence.len() - 1, !running.sequence.record.is_remote_prefill);
        let Layout { page_tokens, page_bytes, snapshot_bytes, slot_bytes, .. } = self.layout;
        // Only the owner is sent a page that is not full.
        let total_pages = if is_owner { rows.div_ceil(page_tokens) } else { rows / page_tokens };
        let placed = running.lease.table().len() as u32;
        let kv_transfer = running.kv_transfer();
        let queued = kv_transfer.inbox.iter().rev().find_map(|(piece, _)| match piece {
            Piece::Page(index) => Some(index + 1),
            _ => None,
        });
        let pages = queued.unwrap_or(placed);
        let is_due = match piece {
            Piece::Page(index) => index == pages && index < total_pages && size == page_bytes,
            Piece::Snapshot(after) => {
                (1..=pages.min(rows / page_tokens)).contains(&after) && size == snapshot_bytes
            }
            Piece::Last if is_owner => pages == total_pages && size == slot_bytes,
            Piece::Last => size == 0,
        };
        kv_transfer.inbox.push_back((piece, bytes));
        if is_owner {
            kv_transfer.phase = Phase::Started(self.now);
        }
        is_due
            .then_some(())
            .ok_or_else(|| format!("it sent {piece:?} out of turn, or of the wrong size"))
    }

    pub(super) fn discard_pieces(&mut self, kv_transfer: &mut KvTransfer) {
        let bytes = kv_transfer.inbox.drain(..).map(|(_, bytes)| bytes.len() as u64).sum();
        self.acknowledge(kv_transfer.peer, bytes);
    }

    /// Returns whether the stream moved on.
    fn import_next(&mut self, slot: SlotId) -> bool {
        let running = &mut self.slots[slot];
        let Some(&(piece, ref bytes)) = running.kv_transfer().inbox.front() else { return false };
        let size = bytes.len() as u64;
        let part = match piece {
            Piece::Page(index) => {
                if let Err(shortage) = self.cache.grow(&mut running.lease, index as usize + 1) {
                    self.out_of_pages |= shortage == Shortage::Full;
                    return false;
                }
                Some(Part::Page(running.lease.table()[index as usize]))
            }
            Piece::Snapshot(_) if !self.cache.needs_snapshots() => None,
            Piece::Snapshot(_) => match self.cache.allocate_snapshot() {
                Err(Shortage::Copying) => return false,
                taken => taken.ok().map(Part::Snapshot),
            },
            Piece::Last if size == 0 && running.in_flight > 0 => return false,
            Piece::Last => {
                (size > 0).then_some(Part::Slot { slot, tokens: running.sequence.len() - 1 })
            }
        };
        let peer = running.kv_transfer().peer;
        let (_, bytes) = running.kv_transfer().inbox.pop_front().expect("it was just seen");
        match part {
            Some(part) => self.submit_transfer(
                Work::Import(vec![(part, bytes)]),
                Transfer { slot, peer, piece, part, size, is_import: true },
            ),
            None if piece == Piece::Last => self.stream_ended(slot),
            None => self.acknowledge(peer, size),
        }
        true
    }

    pub(in crate::scheduler) fn commit_transfer(&mut self, transfer: Transfer, done: Done) {
        let Transfer { slot, peer, piece, part, size, is_import } = transfer;
        match (&self.slots[slot].sequence.kv_transfer, done) {
            _ if is_import => {
                self.commit_import(slot, piece, part);
                self.acknowledge(peer, size);
            }
            (Some(kv_transfer), Done::Exported(mut parts)) => {
                let mut bytes = parts.pop().expect("bytes for the part");
                bytes.resize(size as usize, 0);
                self.actions.push_back(Action::SendToPeer(
                    peer,
                    Message::Piece(kv_transfer.job, piece),
                    Arc::new(bytes),
                ));
            }
            _ => self.peers.free_outbound(peer, size),
        }
        self.work_ended(slot);
    }

    fn commit_import(&mut self, slot: SlotId, piece: Piece, part: Part) {
        let page_tokens = self.layout.page_tokens;
        match (piece, part) {
            (Piece::Page(index), _) => {
                self.publish_pages(slot, (index + 1) * page_tokens);
                let running = &mut self.slots[slot];
                running.planned = running.computed;
                running.sequence.record.received_pages += 1;
            }
            (Piece::Snapshot(pages), Part::Snapshot(id)) => {
                let is_last = (pages + 1) * page_tokens >= self.slots[slot].sequence.len();
                let purpose = if is_last { Purpose::PromptEnd } else { Purpose::Landmark };
                self.commit_snapshot(slot, pages * page_tokens, id, purpose);
            }
            _ if self.slots[slot].stage == Stage::Receiving => self.stream_ended(slot),
            _ => {}
        }
    }

    fn stream_ended(&mut self, slot: SlotId) {
        let running = &mut self.slots[slot];
        if running.sequence.record.is_remote_prefill {
            // It starts again from the cache, where the fetched prefix now is.
            running.stage = Stage::Preempting;
        } else {
            running.stage = Stage::Computing;
            running.kv_transfer().phase = Phase::Delivered;
            let address = self.peers.address(running.kv_transfer().peer);
            running.sequence.record.prefilled_by = Some(address.into());
            self.cache.restored(&mut running.lease);
        }
    }
}

#[cfg(any(test, fuzzing))]
impl Transfer {
    /// The snapshot that it is filling, which no node owns yet.
    pub fn new_snapshot(&self) -> Option<crate::executor::SnapshotId> {
        match self.part {
            Part::Snapshot(id) if self.is_import => Some(id),
            _ => None,
        }
    }
}
