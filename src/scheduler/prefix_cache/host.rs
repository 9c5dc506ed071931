//! The host tier, and the copies between it and the device.
//!
//! One budget covers stored items, their bookkeeping and every copy in flight. Memory is taken as
//! items arrive, so a large budget costs nothing at start-up.

use std::{collections::VecDeque, mem::take, sync::Arc};

use super::{
    Bytes, Cache, CacheConfig, Shortage, WritePolicy,
    disk::file_bytes,
    order::{Class, EvictionOrder},
    tree::{ItemId, Kind, Life, OnDisk, Transit},
};
use crate::executor::{Done, Layout, PageId, Part, SnapshotId, Work};

/// The most bytes in flight in one direction, which bounds how long a copy waits behind others.
const MAX_FLOW_BYTES: u64 = 64 << 20;
/// Items of two sizes come and go, which leaves holes in the heap. A twelfth is kept for those.
const SLACK_DIVISOR: u64 = 12;
/// What an item costs beside its bytes: its node, its links and its share of the key table.
pub const BOOKKEEPING_BYTES: u64 = 400;

pub struct Host {
    pub order: EvictionOrder,
    /// For stored items and for exports, which reserve their place before they start.
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    policy: WritePolicy,
    /// The bound on the bytes in flight in each direction. It admits an item of either kind.
    pub flow_bytes: u64,
    /// Disk reads and imports.
    pub inbound_bytes: u64,
    outbound_bytes: u64,
    /// Items to export when there is time. An entry may be out of date.
    backlog: VecDeque<ItemId>,
    max_backlog: usize,
    /// How many of the next evictions from each device pool are exported ahead of need.
    lookahead: [usize; 2],
    pub should_look_ahead: bool,
    /// Everything is on its way to the disk, whatever the policy.
    closing: bool,
    imports: Vec<(ItemId, Bytes)>,
    exports: Vec<ItemId>,
    /// The items of each submitted copy, oldest first.
    submitted: VecDeque<Vec<ItemId>>,
}

impl Host {
    pub fn new(layout: &Layout, config: &CacheConfig) -> Self {
        let largest = layout.page_bytes.max(layout.snapshot_bytes);
        let flow_bytes = (config.host_bytes / 64).min(MAX_FLOW_BYTES).max(largest);
        // Disk reads and writes hold bytes that the tier may not, and disk entries need nodes too.
        let disk_entries = config.disk_bytes / file_bytes(layout.page_bytes);
        let set_aside = match config.disk_bytes {
            0 => 0,
            _ => 2 * flow_bytes + disk_entries * BOOKKEEPING_BYTES,
        };
        let two_steps = 2 * layout.step_rows.div_ceil(layout.page_tokens);
        let pages_ahead = two_steps.max((flow_bytes / layout.page_bytes.max(1)) as u32);
        Self {
            order: EvictionOrder::default(),
            capacity_bytes: (config.host_bytes - config.host_bytes / SLACK_DIVISOR)
                .saturating_sub(set_aside),
            used_bytes: 0,
            policy: config.write_policy,
            flow_bytes,
            inbound_bytes: 0,
            outbound_bytes: 0,
            backlog: VecDeque::new(),
            max_backlog: 2 * (layout.pages + layout.snapshots) as usize,
            lookahead: [pages_ahead.min(layout.pages / 4), 8.min(layout.snapshots / 4)]
                .map(|items| items as usize),
            should_look_ahead: false,
            closing: false,
            imports: Vec::new(),
            exports: Vec::new(),
            submitted: VecDeque::new(),
        }
    }
}

/// Whether an export started, or the host made room.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    Done,
    /// Worth trying again when a copy in flight has ended.
    Later,
    Never,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Urgency {
    /// The device is about to evict the item.
    Evicting,
    Background,
}

impl Cache {
    /// How many pages the host tier can store.
    pub fn host_capacity_pages(&self) -> u64 {
        self.host.capacity_bytes / (self.item_bytes[Kind::Page as usize] + BOOKKEEPING_BYTES)
    }

    /// The next import or export to submit. Report each, in order, to [`Self::copied`].
    pub fn poll_copy(&mut self) -> Option<Work> {
        if !self.host.imports.is_empty() {
            let imports = take(&mut self.host.imports);
            self.host.submitted.push_back(imports.iter().map(|(item, _)| *item).collect());
            let parts = imports.into_iter().map(|(item, bytes)| (self.part(item), bytes));
            return Some(Work::Import(parts.collect()));
        }
        self.export_ahead_of_eviction();
        while let Some(&item) = self.host.backlog.front() {
            if self.export(item, Urgency::Background) == Attempt::Later {
                break;
            }
            self.host.backlog.pop_front();
        }
        let exports = take(&mut self.host.exports);
        let parts: Vec<_> = exports.iter().map(|&item| self.part(item)).collect();
        (!exports.is_empty()).then(|| {
            self.host.submitted.push_back(exports);
            Work::Export(parts)
        })
    }

    pub fn copied(&mut self, done: Done) {
        let items = self.host.submitted.pop_front().expect("a copy was submitted");
        let mut exported = match done {
            Done::Exported(parts) => parts.into_iter(),
            _ => Vec::new().into_iter(),
        };
        for item in items {
            if self.tree[item].transit.take() == Some(Transit::Exporting) {
                self.host.outbound_bytes -= self.bytes_of(item);
                self.traffic.to_host += item.kind().pages();
                self.store(item, Arc::new(exported.next().expect("bytes for each part")));
            } else {
                self.host.inbound_bytes -= self.bytes_of(item);
            }
            self.settle(item.node());
        }
    }

    /// Starts to bring the disk tier up to date. Nothing may be running.
    pub fn close(&mut self) {
        if !self.disk.is_enabled() {
            return self.host.backlog.clear();
        }
        self.host.closing = true;
        self.queue_every_disk_write();
        // Coldest first, so that a disk too small for everything ends up with the warmest.
        self.host.backlog = self.pools.iter().flat_map(|pool| pool.order.coldest_first()).collect();
    }

    /// Whether no copy is waiting or in flight, the disk's writes included.
    pub fn is_quiet(&self) -> bool {
        self.host.backlog.is_empty() && self.host.submitted.is_empty() && self.disk.is_quiet()
    }

    fn part(&self, item: ItemId) -> Part {
        let id = self.tree[item].device.expect("a copy holds its item's device memory");
        match item.kind() {
            Kind::Page => Part::Page(PageId(id)),
            Kind::Snapshot => Part::Snapshot(SnapshotId(id)),
        }
    }

    /// Starts a pinned, reachable item on its way to the device, unless it is there or coming.
    pub(super) fn fetch(&mut self, item: ItemId) -> Result<(), Shortage> {
        if self.tree[item].device.is_some() {
            return Ok(());
        }
        if self.host.inbound_bytes + self.bytes_of(item) > self.host.flow_bytes {
            return Err(Shortage::Copying);
        }
        self.tree[item].device = Some(self.allocate(item.kind())?);
        self.host.inbound_bytes += self.bytes_of(item);
        match self.tree[item].host.clone() {
            Some(bytes) => self.import(item, bytes),
            None => self.read(item),
        }
        Ok(())
    }

    fn import(&mut self, item: ItemId, bytes: Bytes) {
        self.tree[item].transit = Some(Transit::Importing);
        self.traffic.to_device += item.kind().pages();
        self.host.imports.push((item, bytes));
    }

    /// Passes bytes from the disk on to the device, and keeps them if the host has room.
    pub(super) fn import_from_disk(&mut self, item: ItemId, bytes: Bytes) {
        self.traffic.from_disk += item.kind().pages();
        self.import(item, bytes.clone());
        if self.reserve(item, Urgency::Background) == Attempt::Done {
            self.store(item, bytes);
        }
    }

    /// Queues an item for export if the policy wants it on the host before its eviction.
    pub(super) fn write_through(&mut self, item: ItemId) {
        let wanted = self.host.policy != WritePolicy::Back && self.lacks_host_copy(item);
        // One that is left out is still exported when its eviction nears.
        if wanted && self.host.backlog.len() < self.host.max_backlog {
            self.host.backlog.push_back(item);
        }
    }

    /// Whether the eviction of `item` from the device should wait for its export.
    pub(super) fn save_before_eviction(&mut self, item: ItemId) -> bool {
        self.export(item, Urgency::Evicting) != Attempt::Never
    }

    /// Keeps exports off the path of allocation.
    fn export_ahead_of_eviction(&mut self) {
        if !take(&mut self.host.should_look_ahead) || self.host.capacity_bytes == 0 {
            return;
        }
        for kind in Kind::ALL {
            let pool = &self.pools[kind as usize];
            let ahead = self.host.lookahead[kind as usize].saturating_sub(pool.free.len());
            let next = pool.order.coldest_first().take(ahead);
            let unsaved: Vec<_> = next.filter(|&item| self.lacks_host_copy(item)).collect();
            for item in unsaved {
                self.export(item, Urgency::Evicting);
            }
        }
    }

    fn lacks_host_copy(&self, item: ItemId) -> bool {
        let state = &self.tree[item];
        let wanted = match self.host.policy {
            _ if self.host.closing => state.disk == OnDisk::No,
            WritePolicy::Selective => state.class == Class::Returning,
            WritePolicy::Through | WritePolicy::Back => true,
        };
        wanted
            && self.host.capacity_bytes > 0
            && self.tree[item.node()].life == Life::Findable
            && (state.device.is_some() && state.host.is_none() && state.transit.is_none())
    }

    fn export(&mut self, item: ItemId, urgency: Urgency) -> Attempt {
        if !self.lacks_host_copy(item) {
            return Attempt::Never;
        }
        if self.host.outbound_bytes + self.bytes_of(item) > self.host.flow_bytes {
            return Attempt::Later;
        }
        // Set first, so that making room cannot drop this very item along with its page.
        self.tree[item].transit = Some(Transit::Exporting);
        let attempt = self.reserve(item, urgency);
        if attempt == Attempt::Done {
            self.host.outbound_bytes += self.bytes_of(item);
            self.host.exports.push(item);
        } else {
            self.tree[item].transit = None;
        }
        if attempt == Attempt::Done && item.kind() == Kind::Page && urgency == Urgency::Evicting {
            self.host.backlog.push_front(item.node().snapshot());
            self.host.backlog.truncate(self.host.max_backlog);
        }
        attempt
    }

    /// Takes host memory for `item`, evicting others.
    fn reserve(&mut self, item: ItemId, urgency: Urgency) -> Attempt {
        let bytes = self.bytes_of(item) + BOOKKEEPING_BYTES;
        while self.host.used_bytes + bytes > self.host.capacity_bytes {
            let Some(victim) = self.host.order.coldest_first().next() else {
                return if self.host.outbound_bytes > 0 { Attempt::Later } else { Attempt::Never };
            };
            if urgency == Urgency::Background && self.awaits_disk_write(victim) {
                return Attempt::Later;
            }
            let outranked = self.tree[victim].class > self.tree[item].class;
            if outranked && !self.host.closing && !self.host.order.is_shedding_overdue() {
                return Attempt::Never;
            }
            self.drop_host_copy(victim);
            self.settle(victim.node());
        }
        self.host.used_bytes += bytes;
        Attempt::Done
    }

    /// Fills the place that [`Self::reserve`] took.
    fn store(&mut self, item: ItemId, bytes: Bytes) {
        let state = &mut self.tree[item];
        state.host = Some(bytes);
        if state.pins == 0 {
            self.host.order.touch(item, state.class);
        }
        self.queue_disk_write(item);
    }

    pub(super) fn drop_host_copy(&mut self, item: ItemId) {
        if self.tree[item].host.take().is_some() {
            self.host.used_bytes -= self.bytes_of(item) + BOOKKEEPING_BYTES;
            self.host.order.remove(item);
        }
    }
}
