//! Which worker gets a request. No I/O, lock or clock is here, and no step of a request's choice
//! looks at more than a few workers, however many there are.
//!
//! [`Fleet::shortlist`] names those that are worth asking what they have cached, and
//! [`Fleet::rank`] orders them by their answers and their load.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use serde::Serialize;

use crate::{
    request::{Health, Shedding, Status},
    scheduler::prefix_cache::PageKey,
};

/// The most workers that are asked about one request for one duty.
const SHORTLIST: usize = 4;
/// How many of them may be chosen for having had its prefix. The rest keep the load even.
const HINTED: usize = 2;
/// Hints are forgotten a generation of this many at a time.
const HINTS_PER_GENERATION: usize = 1 << 18;
/// What a request already on a worker costs a newcomer, in tokens of prefill: about the device
/// time of an agent's reply. With much less, a shared system prompt draws everyone to a few workers.
const REQUEST_TOKENS: u64 = 2048;
/// The same for one that waits there for a slot or for memory.
const WAITING_TOKENS: u64 = 16_384;
/// Each request earns this share of a second try after a refusal, up to `MAX_RETRY_CREDIT`.
const RETRY_SHARE: f32 = 0.2;
const MAX_RETRY_CREDIT: f32 = 16.0;
const SUMMARY_LASTS: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Does both prefill and decode.
    Regular,
    Prefill,
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Duty {
    /// Runs the request to its end. Its prefill may be remote.
    Decode,
    /// Remote prefill for a decode worker.
    Prefill,
}

/// Work that this router has sent to a worker. It is known sooner than the worker's status shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub requests: u64,
    pub prefill_tokens: u64,
}

#[derive(Clone)]
pub struct Entry {
    pub role: Role,
    /// `None` while it cannot be reached.
    pub status: Option<Status>,
    /// It gets no new requests.
    pub leaving: bool,
    pub sent: Load,
}

impl Entry {
    pub fn is_fit(&self) -> bool {
        !self.leaving && self.status.as_ref().is_some_and(|status| status.health == Health::Ready)
    }

    /// The cost, in tokens of prefill, of sending it a prompt of which it lacks `uncached_tokens`.
    fn cost(&self, uncached_tokens: u64) -> Option<u64> {
        let status = self.status.as_ref().filter(|_| self.is_fit())?;
        let reported = status.running_requests + status.queued_requests;
        let requests = self.sent.requests.max(reported.into());
        let without_slot = (requests + 1).saturating_sub(status.max_running_requests.into());
        let waiting = without_slot.max(status.queued_requests.into());
        let backlog = self.sent.prefill_tokens.max(status.queued_tokens);
        // Computing a prefix again also delays all who come later, so it counts twice.
        Some(2 * uncached_tokens + backlog + requests * REQUEST_TOKENS + waiting * WAITING_TOKENS)
    }
}

pub struct Fleet {
    entries: BTreeMap<WorkerId, Entry>,
    /// The fit workers for each [`Duty`].
    rosters: [Vec<WorkerId>; 2],
    /// The worker that was last sent each prefix, newer generation first. It only says whom to probe.
    hints: [HashMap<(Duty, u64), WorkerId>; 2],
    retry_credit: f32,
    summary: Status,
    summary_expires: Duration,
    random: fastrand::Rng,
}

impl Fleet {
    pub fn new(seed: u64) -> Self {
        Self {
            entries: BTreeMap::new(),
            rosters: Default::default(),
            hints: Default::default(),
            retry_credit: MAX_RETRY_CREDIT,
            summary: Status::default(),
            summary_expires: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn get(&self, id: WorkerId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn add(&mut self, id: WorkerId, role: Role) {
        self.entries
            .insert(id, Entry { role, status: None, leaving: false, sent: Load::default() });
    }

    pub fn remove(&mut self, id: WorkerId) {
        self.entries.remove(&id);
        self.update_rosters();
    }

    pub fn update(&mut self, id: WorkerId, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let before = (entry.role, entry.is_fit());
        change(entry);
        if before != (entry.role, entry.is_fit()) {
            self.update_rosters();
        }
    }

    /// Any worker can do both duties, so prefill workers also decode when no other is left.
    fn update_rosters(&mut self) {
        let fit = self.entries.iter().filter(|(_, entry)| entry.is_fit()).map(|(&id, _)| id);
        let (prefill, decode): (Vec<_>, _) =
            fit.partition(|id| self.entries[id].role == Role::Prefill);
        self.rosters = if decode.is_empty() { [prefill, decode] } else { [decode, prefill] };
        self.summary_expires = Duration::ZERO;
    }

    pub fn count(&self, duty: Duty) -> usize {
        self.rosters[duty as usize].len()
    }

    pub fn shortlist(&mut self, duty: Duty, keys: &[PageKey]) -> Vec<WorkerId> {
        let roster = &self.rosters[duty as usize];
        let (mut list, mut others) = (Vec::new(), roster.len().min(SHORTLIST));
        let hinted = keys.iter().rev().filter_map(|key| {
            self.hints.iter().find_map(|generation| generation.get(&(duty, short(key))))
        });
        for id in hinted {
            if list.len() < HINTED && !list.contains(id) && roster.binary_search(id).is_ok() {
                list.push(*id);
                others -= 1;
            }
        }
        while others > 0 {
            let id = roster[self.random.usize(..roster.len())];
            if !list.contains(&id) {
                list.push(id);
                others -= 1;
            }
        }
        list
    }

    /// Orders workers, each with the prompt tokens that it lacks, best first. Unfit ones are dropped.
    pub fn rank(&self, offers: &mut Vec<(WorkerId, u64)>) {
        let cost = |&(id, uncached): &(WorkerId, u64)| self.entries.get(&id)?.cost(uncached);
        offers.retain(|offer| cost(offer).is_some());
        offers.sort_by_key(cost);
    }

    /// Notes that a worker has taken a prompt. It keeps fewer hints near its start, since the next
    /// turn of a conversation most often shares nearly all of it.
    pub fn remember(&mut self, duty: Duty, keys: &[PageKey], id: WorkerId) {
        if self.hints[0].len() >= HINTS_PER_GENERATION {
            self.hints.swap(0, 1);
            self.hints[0].clear();
        }
        let from_end = (0..usize::BITS).map_while(|power| keys.len().checked_sub(1 << power));
        self.hints[0].extend(from_end.map(|page| ((duty, short(&keys[page])), id)));
    }

    pub fn claim(&mut self, id: WorkerId, load: Load) {
        self.update(id, |Entry { sent, .. }| {
            sent.requests += load.requests;
            sent.prefill_tokens += load.prefill_tokens;
        });
    }

    pub fn release(&mut self, id: WorkerId, load: Load) {
        self.update(id, |Entry { sent, .. }| {
            sent.requests -= load.requests;
            sent.prefill_tokens -= load.prefill_tokens;
        });
    }

    /// Call it once for each request that arrives.
    pub fn earn_retry_credit(&mut self) {
        self.retry_credit = (self.retry_credit + RETRY_SHARE).min(MAX_RETRY_CREDIT);
    }

    /// Whether a refused request may try another worker. When all are full, few may, so that the
    /// router does not multiply a burst.
    pub fn spend_retry_credit(&mut self) -> bool {
        let allowed = self.retry_credit >= 1.0;
        self.retry_credit -= f32::from(allowed);
        allowed
    }

    /// The status of the whole fleet. A request counts once, on its decode worker.
    pub fn summary(&mut self, now: Duration) -> Status {
        if now >= self.summary_expires {
            (self.summary, self.summary_expires) = (self.sum(), now + SUMMARY_LASTS);
        }
        self.summary.clone()
    }

    fn sum(&self) -> Status {
        let decoders = &self.rosters[Duty::Decode as usize];
        let health = if decoders.is_empty() { Health::Failed } else { Health::Ready };
        let reached = self.entries.iter().filter_map(|(id, e)| Some((id, e, e.status.as_ref()?)));
        let shortest = reached.clone().map(|(_, _, status)| status.context_tokens).min();
        let context_tokens = shortest.unwrap_or(self.summary.context_tokens);
        let (mut sum, mut counted) = (Status { health, context_tokens, ..Status::default() }, 0.0);
        for (id, entry, status) in reached {
            sum.pool_tokens += status.pool_tokens;
            sum.used_tokens += status.used_tokens;
            // A decode worker does not count the tokens of a remote prefill, so none counts twice.
            sum.queued_tokens += status.queued_tokens;
            if entry.role != Role::Prefill || decoders.binary_search(id).is_ok() {
                sum.max_running_requests += status.max_running_requests;
                sum.running_requests += status.running_requests;
                sum.queued_requests += status.queued_requests;
                sum.tokens_per_second += status.tokens_per_second;
                sum.drafts += status.drafts;
                counted += 1.0;
                sum.cache_hit_rate += (status.cache_hit_rate - sum.cache_hit_rate) / counted;
            }
        }
        Status { shedding: self.shedding(), ..sum }
    }

    /// The load shedding that is common to every worker that could prefill a long prompt.
    fn shedding(&self) -> Option<Shedding> {
        let [decoders, prefillers] = &self.rosters;
        let prefills_remotely =
            |id: &WorkerId| !prefillers.is_empty() && self.entries[id].role == Role::Decode;
        let computing = decoders.iter().filter(|id| !prefills_remotely(id)).chain(prefillers);
        let each = computing.map(|id| self.entries[id].status.as_ref()?.shedding);
        each.reduce(|all, one| all?.common(one?))?
    }
}

fn short(key: &PageKey) -> u64 {
    u64::from_le_bytes(key.0.as_chunks().0[0])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::scheduler::prefix_cache::KeyChain;

    const PAGE_TOKENS: u64 = 256;

    fn fleet(roles: impl IntoIterator<Item = Role>) -> Fleet {
        let mut fleet = Fleet::new(1);
        for (id, role) in (0..).map(WorkerId).zip(roles) {
            fleet.add(id, role);
            let context_tokens = 1000 + id.0 as u32;
            let status = Status { max_running_requests: 64, context_tokens, ..Status::default() };
            fleet.update(id, |entry| entry.status = Some(status));
        }
        fleet
    }

    /// The keys of a prompt whose first 40 pages every conversation shares.
    fn keys(conversation: u32, pages: u32) -> Vec<PageKey> {
        let tokens: Vec<_> = (0..pages).map(|at| if at < 40 { 0 } else { conversation }).collect();
        let mut chain = KeyChain::new(&[0; 32], "", 1);
        chain.extend(&tokens);
        chain.keys().into()
    }

    #[test]
    fn among_100_workers_turns_find_their_cache_and_load_is_even_after_asking_only_a_few() {
        let mut fleet = fleet([Role::Regular; 100]);
        let mut caches = vec![HashSet::new(); 100];
        let (load, mut homes) = (Load { requests: 1, prefill_tokens: 0 }, HashMap::new());
        for turn in 0..3 {
            for conversation in 1..=1000 {
                let keys = keys(conversation, 100 + 5 * turn);
                let asked = fleet.shortlist(Duty::Decode, &keys);
                assert_eq!(asked.len(), SHORTLIST);
                let offer = |id: WorkerId| {
                    let cached = keys.partition_point(|key| caches[id.0 as usize].contains(key));
                    (id, (keys.len() - cached) as u64 * PAGE_TOKENS)
                };
                let mut offers = asked.into_iter().map(offer).collect();
                fleet.rank(&mut offers);
                let (id, _) = offers[0];
                assert_eq!(*homes.entry(conversation).or_insert(id), id);
                fleet.remember(Duty::Decode, &keys, id);
                caches[id.0 as usize].extend(keys);
                if turn == 0 {
                    fleet.claim(id, load);
                }
            }
        }
        let busiest = fleet.entries.values().map(|entry| entry.sent.requests).max();
        assert!(busiest <= Some(20), "the mean is 10, and the most {busiest:?}");
    }

    #[test]
    fn a_cached_prefix_wins_until_its_worker_is_far_busier() {
        let mut fleet = fleet([Role::Regular; 2]);
        let best = |fleet: &Fleet| {
            let mut offers = vec![(WorkerId(0), 10_000), (WorkerId(1), 100)];
            fleet.rank(&mut offers);
            offers[0].0
        };
        let load = Load { requests: 4, prefill_tokens: 10_000 };
        fleet.claim(WorkerId(1), load);
        assert_eq!(best(&fleet), WorkerId(1));
        fleet.claim(WorkerId(1), load);
        assert_eq!(best(&fleet), WorkerId(0));
        fleet.release(WorkerId(1), load);
        assert_eq!(best(&fleet), WorkerId(1));
    }

    #[test]
    fn either_role_serves_alone_until_the_other_returns() {
        let (prefill, decode) = (WorkerId(0), WorkerId(1));
        let mut fleet = fleet([Role::Prefill, Role::Decode]);
        let mut without = |gone: &[WorkerId]| {
            for id in [prefill, decode] {
                fleet.update(id, |entry| entry.leaving = gone.contains(&id));
            }
            let summary = fleet.summary(Duration::ZERO);
            assert_eq!(summary.context_tokens, 1000);
            (
                fleet.shortlist(Duty::Decode, &[]),
                fleet.shortlist(Duty::Prefill, &[]),
                summary.health,
            )
        };
        assert_eq!(without(&[decode]), (vec![prefill], vec![], Health::Ready));
        assert_eq!(without(&[prefill]), (vec![decode], vec![], Health::Ready));
        assert_eq!(without(&[prefill, decode]), (vec![], vec![], Health::Failed));
        assert_eq!(without(&[]), (vec![decode], vec![prefill], Health::Ready));
    }

    #[test]
    fn the_fleet_shows_the_prefill_backlog_and_sheds_only_what_every_prefill_worker_would() {
        let mut fleet = fleet([Role::Prefill, Role::Prefill, Role::Decode]);
        let mut overload = |id, above_tokens, only_client| {
            fleet.update(WorkerId(id), |entry| {
                let status = entry.status.as_mut().unwrap();
                status.queued_tokens = 1000;
                status.shedding =
                    Some(Shedding { above_tokens, only_client, ..Shedding::default() });
            });
            let sum = fleet.sum();
            (sum.queued_tokens, sum.shedding.map(|all| (all.above_tokens, all.only_client)))
        };
        assert_eq!(overload(0, 50, Some(7)), (1000, None));
        assert_eq!(overload(1, 90, None), (2000, Some((90, Some(7)))));
        assert_eq!(overload(1, 90, Some(8)), (2000, None));
    }

    #[test]
    fn second_tries_add_a_fifth_to_a_burst_that_every_worker_refuses() {
        let mut fleet = fleet([]);
        let mut retries = 0;
        for _ in 0..1000 {
            fleet.earn_retry_credit();
            while fleet.spend_retry_credit() {
                retries += 1;
            }
        }
        assert_eq!(retries, 215);
    }
}
