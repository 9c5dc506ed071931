//! The owner of every page and snapshot, on the device, in host memory and on disk.
//!
//! A sequence calls [`Cache::find`], takes a [`Lease`] on the result, loads it, grows it, publishes
//! what it computes, and releases it. The scheduler drains [`Cache::poll_copy`] and
//! [`Cache::poll_disk`] and reports what became of each.
//!
//! An item (a page or a snapshot) is in a tier's eviction order exactly while it has a copy in that
//! tier and no sequence pins it.

#[cfg(any(test, fuzzing))]
mod audit;
mod disk;
mod former;
mod host;
mod key;
mod lease;
mod occupancy;
mod order;
mod tree;

use std::{sync::Arc, time::Duration};

use self::{
    disk::Disk,
    host::Host,
    order::{Class, EvictionOrder},
    tree::{ItemId, Life, NodeId, OnDisk, Tree},
};
pub use self::{
    disk::{DiskDone, DiskOp, EntryName},
    host::BOOKKEEPING_BYTES,
    key::{KeyChain, PageKey, common_pages},
    lease::{Fate, Hit, Lease, Load, Purpose},
    occupancy::PageTraffic,
    tree::Kind,
};
use crate::executor::Layout;

/// An exported page or snapshot, shared between the host tier and the copies that read it.
pub type Bytes = Arc<Vec<u8>>;

#[derive(Clone, Copy, Debug, Default)]
pub struct CacheConfig {
    /// Keep nothing: no prefix is ever reused.
    pub disabled: bool,
    /// All the host memory that the cache may use, or 0 for no host tier.
    pub host_bytes: u64,
    pub write_policy: WritePolicy,
    /// 0 for no disk tier. The disk is reached only through the host tier.
    pub disk_bytes: u64,
}

/// When an item is copied from the device to the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WritePolicy {
    /// As soon as it is computed.
    #[default]
    Through,
    /// As soon as its conversation has come back, and otherwise never.
    Selective,
    /// Shortly before the device evicts it.
    Back,
}

/// Why device memory cannot be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// Some will come when a copy in flight ends.
    Copying,
    /// Running sequences hold all of it.
    Full,
}

/// The device's pages, or its snapshots.
struct Pool {
    free: Vec<u32>,
    order: EvictionOrder,
}

impl Pool {
    fn new(size: u32) -> Self {
        Self { free: (0..size).rev().collect(), order: EvictionOrder::default() }
    }
}

pub struct Cache {
    enabled: bool,
    page_tokens: u32,
    /// The size of each [`Kind`]. Snapshots of size 0 are not needed to resume.
    item_bytes: [u64; 2],
    tree: Tree,
    pools: [Pool; 2],
    host: Host,
    disk: Disk,
    /// Set only if the disk has entries under it.
    former_fingerprint: Option<[u8; 32]>,
    pub traffic: PageTraffic,
}

impl Cache {
    pub fn new(layout: &Layout, config: &CacheConfig) -> Self {
        let host = Host::new(layout, config);
        Self {
            enabled: !config.disabled && (layout.snapshot_bytes == 0 || layout.snapshots > 0),
            page_tokens: layout.page_tokens,
            item_bytes: [layout.page_bytes, layout.snapshot_bytes],
            tree: Tree::default(),
            pools: [Pool::new(layout.pages), Pool::new(layout.snapshots)],
            disk: Disk::new(config.disk_bytes),
            former_fingerprint: None,
            host,
            traffic: PageTraffic::default(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// Whether a hit must end at a snapshot.
    pub fn needs_snapshots(&self) -> bool {
        self.enabled && self.item_bytes[Kind::Snapshot as usize] > 0
    }

    /// Device pages that are free or could be evicted.
    pub fn available_pages(&self) -> u32 {
        let pool = &self.pools[Kind::Page as usize];
        pool.free.len() as u32 + pool.order.len()
    }

    /// Lets time pass, which only the disk tier notices.
    pub fn tick(&mut self, now: Duration) {
        self.disk.now = now;
        self.abandon_slow_reads();
    }

    /// Forgets everything, in every tier.
    pub fn flush(&mut self) {
        self.tree.ids().for_each(|node| self.forget(node));
    }

    fn bytes_of(&self, item: ItemId) -> u64 {
        self.item_bytes[item.kind() as usize]
    }

    /// Takes device memory, evicting the coldest item once the host has its copy.
    fn allocate(&mut self, kind: Kind) -> Result<u32, Shortage> {
        let pool = &mut self.pools[kind as usize];
        if pool.free.is_empty() {
            let victim = pool.order.coldest_first().next().ok_or(Shortage::Full)?;
            if self.tree[victim].transit.is_some() || self.save_before_eviction(victim) {
                return Err(Shortage::Copying);
            }
            self.traffic.evicted += kind.pages();
            self.drop_device_copy(victim);
            self.settle(victim.node());
        }
        // Only after progress, or those items could displace each other from a small host for ever.
        self.host.should_look_ahead = true;
        Ok(self.pools[kind as usize].free.pop().expect("an item was just evicted"))
    }

    fn drop_device_copy(&mut self, item: ItemId) {
        let pool = &mut self.pools[item.kind() as usize];
        pool.free.extend(self.tree[item].device.take());
        pool.order.remove(item);
    }

    /// Calls `visit` with the order of each tier that has a copy of `item`.
    fn for_each_order(&mut self, item: ItemId, mut visit: impl FnMut(&mut EvictionOrder)) {
        let state = &self.tree[item];
        if state.device.is_some() {
            visit(&mut self.pools[item.kind() as usize].order);
        }
        if state.host.is_some() {
            visit(&mut self.host.order);
        }
        if state.disk != OnDisk::No {
            visit(&mut self.disk.order);
        }
    }

    fn pin(&mut self, item: ItemId) {
        self.tree[item].pins += 1;
        if self.tree[item].pins == 1 {
            self.for_each_order(item, |order| order.hold(item));
        }
    }

    fn unpin(&mut self, item: ItemId) {
        self.tree[item].pins -= 1;
        self.touch(item);
        if self.tree[item.node()].life != Life::Findable || !self.tree[item].has_copy() {
            self.settle(item.node());
        }
    }

    /// Marks `item` as just used, in every tier.
    fn touch(&mut self, item: ItemId) {
        let state = &self.tree[item];
        if state.pins == 0 {
            let class = state.class;
            self.for_each_order(item, |order| order.touch(item, class));
        }
    }

    fn promote(&mut self, item: ItemId, class: Class) {
        if self.tree[item].class < class {
            self.tree[item].class = class;
            self.write_through(item);
        }
    }

    fn forget(&mut self, node: NodeId) {
        self.tree.forget(node);
        // At once, because a new node with the same key would use the same file.
        Kind::ALL.into_iter().for_each(|kind| self.drop_disk_copy(node.item(kind)));
        self.settle(node);
    }

    /// Frees what is left of a node that was forgotten or whose page has gone from every tier.
    fn settle(&mut self, node: NodeId) {
        let page = &self.tree[node.page()];
        if self.tree[node].life == Life::Findable && (page.has_copy() || page.pins > 0) {
            return;
        }
        let mut unused = true;
        for item in Kind::ALL.map(|kind| node.item(kind)) {
            if self.tree[item].is_idle() {
                self.drop_device_copy(item);
                self.drop_host_copy(item);
                self.drop_disk_copy(item);
            } else {
                unused = false;
            }
        }
        if unused {
            self.tree.remove(node);
        }
    }
}
