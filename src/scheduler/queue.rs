//! Admitted requests that hold no device memory, in the order in which they are served.
//!
//! Higher priority goes first. Within a priority, clients take turns: each has at most one request
//! in a round, so a flood from one delays another's request by a single place. A request with a
//! [`Claim`] goes before all that have none.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem::replace,
    ops::{Bound, Index},
    time::Duration,
};

use super::{RequestId, sequence::Sequence};
use crate::executor::SlotId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    priority: Reverse<i32>,
    /// 0 for a sequence that has run before.
    round: u64,
    id: RequestId,
}

impl Place {
    /// The place of a preempted sequence, which is ahead of new ones of its priority.
    pub fn resuming(sequence: &Sequence) -> Self {
        Self { priority: Reverse(sequence.priority), round: 0, id: sequence.id }
    }

    /// Behind every request.
    pub fn last() -> Self {
        Self { priority: Reverse(i32::MIN), round: u64::MAX, id: RequestId::default() }
    }

    pub fn is_resuming(&self) -> bool {
        self.round == 0
    }
}

/// A running sequence that is about to publish a waiting one's first `tokens` tokens.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Leader {
    pub tokens: u32,
    pub id: RequestId,
    pub slot: SlotId,
}

/// Why a request starts before its place would let it, in the order in which claims are met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// Another client holds more than its share of the slots, and must give one up.
    Share,
    /// Its wait budget is running out, and running sequences must make room.
    Deadline,
    /// The same for a stream whose state has been evicted, or whose client holds the most slots. It
    /// preempts nothing.
    NextFree,
}

pub struct Waiting {
    pub sequence: Sequence,
    /// An estimate of the tokens that it will have to compute.
    pub uncached_tokens: u32,
    pub leader: Option<Leader>,
    /// When it first found too little memory.
    pub blocked_since: Option<Duration>,
    claim: Option<(Claim, Duration)>,
}

impl Waiting {
    pub fn has_claim(&self) -> bool {
        self.claim.is_some()
    }
}

#[derive(Default)]
pub struct Queue {
    waiting: BTreeMap<Place, Waiting>,
    /// With each, the deadline that orders it.
    claims: BTreeSet<(Claim, Duration, Place)>,
    /// The round being served.
    round: u64,
    uncached_tokens: u64,
    last_id: u64,
    /// Whether anything has happened that could let a waiting request start.
    pub needs_review: bool,
    /// When estimates and claims are to be reviewed, even if nothing has happened.
    pub claims_due_at: Duration,
}

impl Queue {
    pub fn new_id(&mut self) -> RequestId {
        self.last_id += 1;
        RequestId(self.last_id)
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn uncached_tokens(&self) -> u64 {
        self.uncached_tokens
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Place, &Waiting)> {
        self.waiting.iter()
    }

    /// Where a new request would stand.
    pub fn place_for(&self, sequence: &Sequence) -> Place {
        let same_sender = |other: &Sequence| {
            other.client == sequence.client && other.priority == sequence.priority
        };
        let latest = self.waiting.iter().rfind(|(_, waiting)| same_sender(&waiting.sequence));
        let round = latest.map_or(0, |(place, _)| place.round).max(self.round) + 1;
        Place { round, ..Place::resuming(sequence) }
    }

    pub fn insert(&mut self, place: Place, sequence: Sequence, uncached_tokens: u32) {
        self.uncached_tokens += u64::from(uncached_tokens);
        let waiting =
            Waiting { sequence, uncached_tokens, leader: None, blocked_since: None, claim: None };
        self.waiting.insert(place, waiting);
        self.needs_review = true;
    }

    pub fn set_uncached_tokens(&mut self, place: Place, tokens: u32) {
        let before = replace(&mut self.get_mut(place).uncached_tokens, tokens);
        self.uncached_tokens = self.uncached_tokens + u64::from(tokens) - u64::from(before);
    }

    pub fn claims(&self) -> impl DoubleEndedIterator<Item = (Place, Claim)> {
        self.claims.iter().map(|&(claim, _, place)| (place, claim))
    }

    /// A request that has a claim keeps that one.
    pub fn claim(&mut self, place: Place, claim: Claim, deadline: Duration) {
        let waiting = self.get_mut(place);
        if waiting.claim.is_none() {
            waiting.claim = Some((claim, deadline));
            waiting.sequence.wait.is_claimed = true;
            self.claims.insert((claim, deadline, place));
            self.needs_review = true;
        }
    }

    pub fn revoke_claim(&mut self, place: Place) {
        if let Some((claim, deadline)) = self.get_mut(place).claim.take() {
            self.claims.remove(&(claim, deadline, place));
            self.needs_review = true;
        }
    }

    /// The place behind `place`, or the first.
    pub fn after(&self, place: Option<Place>) -> Option<Place> {
        let from = place.map_or(Bound::Unbounded, Bound::Excluded);
        self.waiting.range((from, Bound::Unbounded)).next().map(|(place, _)| *place)
    }

    pub fn find(&self, id: RequestId) -> Option<Place> {
        self.waiting.keys().find(|place| place.id == id).copied()
    }

    pub fn get_mut(&mut self, place: Place) -> &mut Waiting {
        self.waiting.get_mut(&place).expect("a place in the queue")
    }

    pub fn remove(&mut self, place: Place) -> Sequence {
        if self.after(None) == Some(place) {
            self.round = self.round.max(place.round);
        }
        let waiting = self.waiting.remove(&place).expect("a place in the queue");
        self.uncached_tokens -= u64::from(waiting.uncached_tokens);
        if let Some((claim, deadline)) = waiting.claim {
            self.claims.remove(&(claim, deadline, place));
        }
        waiting.sequence
    }
}

impl Index<Place> for Queue {
    type Output = Waiting;

    fn index(&self, place: Place) -> &Waiting {
        &self.waiting[&place]
    }
}
