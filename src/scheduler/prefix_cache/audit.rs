//! A check, for the simulation, that every page, snapshot and byte has exactly one owner.

use super::{
    Cache, Kind, Lease,
    host::BOOKKEEPING_BYTES,
    tree::{Life, OnDisk, Transit},
};
use crate::executor::{Layout, SnapshotId};

impl Cache {
    pub fn audit<'a>(
        &self,
        layout: &Layout,
        leases: impl Iterator<Item = &'a Lease>,
        snapshots_being_taken: impl Iterator<Item = SnapshotId>,
    ) {
        let mut owned = [self.pools[0].free.clone(), self.pools[1].free.clone()];
        owned[Kind::Snapshot as usize].extend(snapshots_being_taken.map(|id| id.0));
        let mut pins = vec![0; 2 * self.tree.ids().len()];
        for lease in leases {
            lease.pinned().for_each(|item| pins[item.index()] += 1);
            lease.private().for_each(|(kind, id)| owned[kind as usize].push(id));
        }

        // Device pages, device snapshots, host and disk.
        let mut evictable = [0; 4];
        let (mut host_bytes, mut disk_bytes) = (0, 0);
        for id in self.tree.ids().flat_map(|node| Kind::ALL.map(|kind| node.item(kind))) {
            let item = &self.tree[id];
            assert_eq!(item.pins, pins[id.index()], "pins and leases disagree");
            assert!(item.transit.is_none() || item.device.is_some(), "a copy lost its memory");
            assert!(self.tree[id.node()].life != Life::Free || !item.has_copy());
            owned[id.kind() as usize].extend(item.device);
            if item.host.is_some() || item.transit == Some(Transit::Exporting) {
                host_bytes += self.bytes_of(id) + BOOKKEEPING_BYTES;
            }
            if item.disk != OnDisk::No {
                disk_bytes += self.file_bytes(id);
            }
            if item.pins == 0 {
                evictable[id.kind() as usize] += u32::from(item.device.is_some());
                evictable[2] += u32::from(item.host.is_some());
                evictable[3] += u32::from(item.disk != OnDisk::No);
            }
        }

        for (mut ids, size) in owned.into_iter().zip([layout.pages, layout.snapshots]) {
            ids.sort_unstable();
            assert!(ids.iter().copied().eq(0..size), "device memory is lost or shared: {ids:?}");
        }
        let orders =
            [&self.pools[0].order, &self.pools[1].order, &self.host.order, &self.disk.order];
        assert_eq!(orders.map(|order| order.len()), evictable);
        assert_eq!((host_bytes, disk_bytes), (self.host.used_bytes, self.disk.used_bytes));
        assert!(host_bytes <= self.host.capacity_bytes && disk_bytes <= self.disk.capacity_bytes);
        assert!(self.host.inbound_bytes <= self.host.flow_bytes);
    }
}
