//! A stream of pieces to a peer.
//!
//! A page is exported straight behind the step that fills it, so it travels during the next step.
//! A snapshot can be pinned only once it has been taken, and later pages do not wait for that.

use super::{
    Contents, Peers, PieceCopy, Route, SequenceKv,
    protocol::{Message, Piece},
};
use crate::{
    executor::{Part, Work},
    scheduler::prefix_cache::PrefixCache,
};

pub struct Outbound {
    contents: Contents,
    /// `None` before the peer has asked for pieces, and after the last one.
    cursor: Option<Cursor>,
}

#[derive(Clone, Copy)]
struct Cursor {
    next_page: u32,
    /// The first page whose snapshot, if it has one, has yet to be sent.
    next_snapshot: u32,
    end_tokens: u32,
}

impl Outbound {
    pub(super) fn new(contents: Contents) -> Self {
        Self { contents, cursor: None }
    }

    pub fn start(&mut self, first_page: u32, end_tokens: u32) {
        self.cursor = Some(Cursor { next_page: first_page, next_snapshot: first_page, end_tokens });
    }

    pub fn pages_left(&self, page_tokens: u32) -> Option<u32> {
        self.cursor.map(|cursor| cursor.end_tokens.div_ceil(page_tokens) - cursor.next_page)
    }

    /// The next export, if its piece is ready and the link's window has room for it.
    pub fn poll(
        &mut self,
        route: Route,
        kv: &mut SequenceKv<'_>,
        cache: &mut PrefixCache,
        peers: &mut Peers,
    ) -> Option<(Work, PieceCopy)> {
        loop {
            let mut cursor = self.cursor?;
            let (piece, part) = cursor.advance(self.contents, kv, cache)?;
            let size = part.map_or(0, |part| peers.bytes_of(route.peer, part));
            if part.is_some() && !peers.reserve_outbound(route.peer, size) {
                return None;
            }
            self.cursor = (piece != Piece::Last).then_some(cursor);
            match part {
                Some(part) => return Some(PieceCopy::export(route, kv.slot, piece, part, size)),
                None if piece == Piece::Last => {
                    peers.send(route.peer, Message::Piece(route.id, piece));
                }
                None => {}
            }
        }
    }
}

impl Cursor {
    /// Moves past the next piece if it is ready, and returns it with its device memory. A snapshot
    /// that is not worth sending has none, nor has a last piece without the slot.
    fn advance(
        &mut self,
        contents: Contents,
        kv: &mut SequenceKv<'_>,
        cache: &mut PrefixCache,
    ) -> Option<(Piece, Option<Part>)> {
        let Self { next_page, next_snapshot, end_tokens: end } = *self;
        let page_tokens = kv.layout.page_tokens;
        let (sent, boundary) = (next_page * page_tokens, (next_snapshot + 1) * page_tokens);
        let owes_snapshot = cache.needs_snapshots() && boundary <= sent.min(end);
        let is_settled = kv.computed >= boundary && !kv.snapshot_boundaries.contains_key(&boundary);
        if owes_snapshot && is_settled {
            self.next_snapshot += 1;
            let is_last = boundary + page_tokens > end;
            let snapshot = cache.hold_snapshot(kv.lease, &kv.keys[next_snapshot as usize], is_last);
            return Some((Piece::Snapshot(next_snapshot + 1), snapshot.map(Part::Snapshot)));
        }
        if sent < end {
            if kv.planned < end.min(sent + page_tokens) {
                return None;
            }
            self.next_page += 1;
            let page = kv.lease.table()[next_page as usize];
            return Some((Piece::Page(next_page), Some(Part::Page(page))));
        }
        let carries_slot = contents == Contents::Prompt && kv.layout.slot_bytes > 0;
        // A slot that came whole from the cache must have been restored, and an empty piece must
        // not overtake a copy.
        let is_busy = if carries_slot { kv.is_restoring } else { kv.has_work_in_flight };
        let slot = carries_slot.then_some(Part::Slot { slot: kv.slot, tokens: end });
        (!is_busy && !owes_snapshot && kv.planned >= end).then_some((Piece::Last, slot))
    }
}
