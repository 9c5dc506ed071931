//! The disk tier's bookkeeping. The driver does the reading and writing.
//!
//! Whatever reaches the host tier is written on. A read lands in host memory, never in a page, so
//! one that is given up on can do no harm when it ends. No failure here is worse than a miss.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{
    Bytes, Cache, PageKey,
    order::{Class, EvictionOrder},
    tree::{ItemId, Kind, Life, OnDisk, Transit},
};

/// A read that takes longer is a miss.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// How long reads rest after a slow one, and writes after a failed one.
const REST: Duration = Duration::from_secs(10);
/// Reads stop for as long as this many that were given up on have still not ended.
const MAX_ABANDONED_READS: usize = 256;
const BLOCK_BYTES: u64 = 4096;

/// The most that an item takes on the disk: whole blocks, and one more for its header.
pub fn file_bytes(item_bytes: u64) -> u64 {
    item_bytes.next_multiple_of(BLOCK_BYTES) + BLOCK_BYTES
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryName {
    pub key: PageKey,
    pub kind: Kind,
}

/// Writes and removals must take effect in order. Reads may run beside them and each other.
#[derive(Debug)]
pub enum DiskOp {
    Read { id: u64, name: EntryName },
    Write { name: EntryName, bytes: Bytes },
    Remove(EntryName),
}

#[derive(Debug)]
pub enum DiskDone {
    /// `bytes` is `None` unless the entry was there, whole and undamaged.
    Read {
        id: u64,
        bytes: Option<Vec<u8>>,
    },
    Written {
        name: EntryName,
        succeeded: bool,
    },
}

#[derive(Default)]
pub struct Disk {
    pub order: EvictionOrder,
    pub now: Duration,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    /// By item index, the key in a file's name where that is not the key of the item's node.
    pub former_keys: HashMap<usize, PageKey>,
    ops: VecDeque<DiskOp>,
    /// Reads in flight, by id and so by age, with their deadlines.
    reads: BTreeMap<u64, (ItemId, Duration)>,
    next_read: u64,
    abandoned_reads: usize,
    reads_resume_at: Duration,
    /// Items to write. An entry may be out of date.
    backlog: VecDeque<ItemId>,
    writing_bytes: u64,
    writes_resume_at: Duration,
}

impl Disk {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { capacity_bytes, ..Self::default() }
    }

    pub fn is_enabled(&self) -> bool {
        self.capacity_bytes > 0
    }

    pub fn is_readable(&self) -> bool {
        self.now >= self.reads_resume_at && self.abandoned_reads < MAX_ABANDONED_READS
    }

    fn is_writable(&self) -> bool {
        self.is_enabled() && self.now >= self.writes_resume_at
    }

    pub fn is_quiet(&self) -> bool {
        self.ops.is_empty() && self.backlog.is_empty() && self.writing_bytes == 0
    }
}

impl Cache {
    /// Learns what an earlier process left on the disk, given coldest first.
    pub fn adopt_disk_entries(&mut self, names: impl IntoIterator<Item = EntryName>) {
        for name in names {
            let item = self.tree.get_or_insert(None, name.key).item(name.kind);
            self.tree[item].disk = OnDisk::Yes;
            self.disk.used_bytes += self.file_bytes(item);
            self.disk.order.touch(item, Class::SeenOnce);
        }
        self.make_disk_room(0);
    }

    /// The disk's entries, coldest first.
    pub fn disk_entries(&self) -> impl Iterator<Item = EntryName> {
        self.disk.order.coldest_first().map(|item| self.name(item))
    }

    /// When [`Self::tick`] next has something to do.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.disk.reads.first_key_value().map(|(_, &(_, deadline))| deadline)
    }

    pub fn poll_disk(&mut self) -> Option<DiskOp> {
        while let Some(&item) = self.disk.backlog.front() {
            if self.lacks_disk_copy(item) {
                if self.disk.writing_bytes + self.bytes_of(item) > self.host.flow_bytes {
                    break;
                }
                self.write(item);
            }
            self.disk.backlog.pop_front();
        }
        self.disk.ops.pop_front()
    }

    pub fn handle_disk_done(&mut self, done: DiskDone) {
        match done {
            DiskDone::Read { id, bytes } => match (self.disk.reads.remove(&id), bytes) {
                (None, _) => self.disk.abandoned_reads -= 1,
                (Some((item, _)), Some(bytes)) if bytes.len() as u64 == self.bytes_of(item) => {
                    self.import_from_disk(item, Arc::new(bytes));
                }
                (Some((item, _)), _) => {
                    self.drop_disk_copy(item);
                    self.give_up_read(item);
                }
            },
            DiskDone::Written { name, succeeded } => self.written(name, succeeded),
        }
    }

    fn name(&self, item: ItemId) -> EntryName {
        let former = self.disk.former_keys.get(&item.index()).copied();
        EntryName { key: former.unwrap_or(self.tree[item.node()].key), kind: item.kind() }
    }

    pub(super) fn file_bytes(&self, item: ItemId) -> u64 {
        file_bytes(self.bytes_of(item))
    }

    pub(super) fn read(&mut self, item: ItemId) {
        let id = self.disk.next_read;
        self.disk.next_read += 1;
        self.tree[item].transit = Some(Transit::Reading);
        self.disk.reads.insert(id, (item, self.disk.now + READ_TIMEOUT));
        self.disk.ops.push_back(DiskOp::Read { id, name: self.name(item) });
    }

    fn give_up_read(&mut self, item: ItemId) {
        self.host.inbound_bytes -= self.bytes_of(item);
        self.tree[item].transit = None;
        self.drop_device_copy(item);
        self.settle(item.node());
    }

    /// Drops the entry whose read is overdue. The reads behind it may only have been kept waiting.
    pub(super) fn abandon_slow_reads(&mut self) {
        let Some((_, &(slowest, deadline))) = self.disk.reads.first_key_value() else { return };
        if deadline > self.disk.now {
            return;
        }
        tracing::warn!("a disk cache read took over {READ_TIMEOUT:?}; reads rest for {REST:?}");
        self.disk.reads_resume_at = self.disk.now + REST;
        self.drop_disk_copy(slowest);
        while let Some((_, (item, _))) = self.disk.reads.pop_first() {
            self.disk.abandoned_reads += 1;
            self.give_up_read(item);
        }
    }

    fn lacks_disk_copy(&self, item: ItemId) -> bool {
        let state = &self.tree[item];
        self.disk.is_writable()
            && self.tree[item.node()].life == Life::Findable
            && (state.host.is_some() && state.disk == OnDisk::No)
    }

    /// Whether the host should keep `item` a little longer, for the disk to catch up.
    pub(super) fn awaits_disk_write(&self, item: ItemId) -> bool {
        self.lacks_disk_copy(item) && !self.disk.backlog.is_empty()
    }

    pub(super) fn queue_disk_write(&mut self, item: ItemId) {
        if self.lacks_disk_copy(item) && self.disk.backlog.len() < 2 * self.tree.ids().len() {
            self.disk.backlog.push_back(item);
        }
    }

    pub(super) fn queue_every_disk_write(&mut self) {
        self.disk.writes_resume_at = Duration::ZERO;
        self.disk.backlog = self.host.order.coldest_first().collect();
    }

    fn write(&mut self, item: ItemId) {
        // Making room may take the page of this very snapshot, and the snapshot with it.
        if !self.make_disk_room(self.file_bytes(item)) {
            return;
        }
        let state = &mut self.tree[item];
        let Some(bytes) = state.host.clone() else { return };
        state.disk = OnDisk::Writing;
        if state.pins == 0 {
            self.disk.order.touch(item, state.class);
        }
        self.disk.used_bytes += self.file_bytes(item);
        self.disk.writing_bytes += self.bytes_of(item);
        self.traffic.to_disk += item.kind().pages();
        self.disk.ops.push_back(DiskOp::Write { name: self.name(item), bytes });
    }

    fn written(&mut self, name: EntryName, succeeded: bool) {
        self.disk.writing_bytes -= self.item_bytes[name.kind as usize];
        if !succeeded {
            self.disk.writes_resume_at = self.disk.now + REST;
        }
        let Some(item) = self.tree.get(&name.key).map(|node| node.item(name.kind)) else { return };
        if !succeeded {
            self.drop_disk_copy(item);
            self.settle(item.node());
        } else if self.tree[item].disk == OnDisk::Writing {
            self.tree[item].disk = OnDisk::Yes;
        }
    }

    fn make_disk_room(&mut self, bytes: u64) -> bool {
        while self.disk.used_bytes + bytes > self.disk.capacity_bytes {
            let Some(victim) = self.disk.order.coldest_first().next() else { return false };
            self.drop_disk_copy(victim);
            self.settle(victim.node());
        }
        true
    }

    pub(super) fn drop_disk_copy(&mut self, item: ItemId) {
        if std::mem::take(&mut self.tree[item].disk) != OnDisk::No {
            self.disk.used_bytes -= self.file_bytes(item);
            self.disk.order.remove(item);
            self.disk.ops.push_back(DiskOp::Remove(self.name(item)));
            self.disk.former_keys.remove(&item.index());
        }
    }
}
