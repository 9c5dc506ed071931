//! The names by which NVIDIA's tools and the kernel's log know a GPU.

use std::ops::Range;

use cudarc::driver::result;

use super::driver::Driver;
use crate::backend::Result;

pub struct Identity {
    pub uuid: String,
    pub pci: String,
    pub name: String,
}

pub fn identify(ordinals: Range<u32>) -> Result<Vec<Identity>> {
    let driver = Driver::start()?;
    let identify = |ordinal| {
        let gpu = driver.gpu(ordinal)?;
        let bytes = result::device::get_uuid(gpu.device)?.bytes;
        let hex = |part: Range<usize>| -> String {
            bytes[part].iter().map(|&byte| format!("{:02x}", byte as u8)).collect()
        };
        let uuid = format!("GPU-{}", [0..4, 4..6, 6..8, 8..10, 10..16].map(hex).join("-"));
        Ok(Identity { uuid, pci: gpu.bus_id, name: gpu.name })
    };
    ordinals.map(identify).collect()
}
