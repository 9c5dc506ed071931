//! How many requests each client has.

use std::collections::BTreeMap;

/// A large share is more than one in this many requests.
const LARGE_SHARE: usize = 4;

#[derive(Clone, Default)]
pub struct Shares {
    held: BTreeMap<u64, usize>,
    total: usize,
}

impl Shares {
    /// `clients` has one entry for each request.
    pub fn of(clients: impl Iterator<Item = u64>) -> Self {
        let mut shares = Self::default();
        clients.for_each(|client| shares.add(client));
        shares
    }

    /// Whether a client with `more` would still have as many as one with `fewer`, if it gave that
    /// one a slot. If not, the two would take it from each other for ever.
    pub fn is_unfair(more: usize, fewer: usize) -> bool {
        more >= fewer + 2
    }

    pub fn is_large(&self, held: usize) -> bool {
        held * LARGE_SHARE > self.total
    }

    pub fn held_by(&self, client: u64) -> usize {
        self.held.get(&client).copied().unwrap_or(0)
    }

    /// The client with the most, and how many that is.
    pub fn largest(&self) -> Option<(u64, usize)> {
        self.held.iter().map(|(&client, &held)| (client, held)).max_by_key(|&(_, held)| held)
    }

    /// The client that has most of all requests, if it has several.
    pub fn majority(&self) -> Option<u64> {
        let (client, held) = self.largest()?;
        (held > 1 && 2 * held > self.total).then_some(client)
    }

    pub fn add(&mut self, client: u64) {
        *self.held.entry(client).or_default() += 1;
        self.total += 1;
    }

    pub fn remove(&mut self, client: u64) {
        self.held.entry(client).and_modify(|held| *held -= 1);
        self.total -= 1;
    }
}
