//! How full each tier is, and what has moved between them.

use super::{Cache, Kind};

pub struct Occupancy {
    /// Device pages that only the cache holds.
    pub evictable_pages: u32,
    pub host_bytes: u64,
    pub host_capacity_bytes: u64,
    pub disk_bytes: u64,
    pub disk_capacity_bytes: u64,
}

/// Pages, counted from the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct PageTraffic {
    /// From the device.
    pub evicted: u64,
    pub to_device: u64,
    pub to_host: u64,
    pub from_disk: u64,
    pub to_disk: u64,
}

impl Kind {
    /// What one item of this kind adds to a count of pages.
    pub(super) fn pages(self) -> u64 {
        (self == Self::Page).into()
    }
}

impl Cache {
    pub fn occupancy(&self) -> Occupancy {
        Occupancy {
            evictable_pages: self.pools[Kind::Page as usize].order.len(),
            host_bytes: self.host.used_bytes,
            host_capacity_bytes: self.host.capacity_bytes,
            disk_bytes: self.disk.used_bytes,
            disk_capacity_bytes: self.disk.capacity_bytes,
        }
    }
}
