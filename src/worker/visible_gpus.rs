//! Whether this process has been given an NVIDIA GPU that the CUDA backend supports.

use std::{env, fs, path::Path};

use crate::backend::cuda;

pub fn has_supported_gpu() -> bool {
    cuda::has_supported_gpu().unwrap_or_else(|_| {
        let chosen = env::var("CUDA_VISIBLE_DEVICES").ok();
        has_gpu_without_driver(Path::new("/"), chosen.as_deref())
    })
}

/// For when libcuda is missing, is too old or does not match the kernel's module. A container sees
/// all of its host's PCI devices, but has device files only for the GPUs that it was given.
fn has_gpu_without_driver(root: &Path, cuda_visible_devices: Option<&str>) -> bool {
    let entries = |folder| root.join(folder).read_dir().into_iter().flatten().flatten();
    let is_gpu_file = |entry: fs::DirEntry| {
        let name = entry.file_name();
        name.to_string_lossy().strip_prefix("nvidia").is_some_and(|n| n.parse::<u32>().is_ok())
    };
    // The list ends at its first entry that is neither a number nor a UUID, such as -1 or none.
    let names_a_gpu = |list: &str| {
        list.starts_with(|c: char| c.is_ascii_digit())
            || list.starts_with("GPU-")
            || list.starts_with("MIG-")
    };
    cuda_visible_devices.is_none_or(names_a_gpu)
        && entries("dev").any(is_gpu_file)
        && entries("sys/bus/pci/devices").any(|entry| is_ampere_or_later(&entry.path()))
}

fn is_ampere_or_later(pci_device: &Path) -> bool {
    const NVIDIA: u32 = 0x10de;
    const DISPLAY_CONTROLLER: u32 = 0x03;
    let number = |file| {
        let text = fs::read_to_string(pci_device.join(file)).ok()?;
        u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
    };
    // Device ids rise with the generation, except that the last of Turing's follow the A100's.
    number("vendor") == Some(NVIDIA)
        && number("class").is_some_and(|class| class >> 16 == DISPLAY_CONTROLLER)
        && matches!(number("device"), Some(0x2080..0x2100 | 0x2200..))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::numa::tests::sysfs;

    #[test]
    fn a_gpu_counts_without_its_driver_unless_it_is_old_hidden_or_not_in_the_container() {
        let is_visible = |file, device: &str, chosen| {
            let root = sysfs(&[
                (file, b""),
                ("sys/bus/pci/devices/a/vendor", b"0x10de\n"),
                ("sys/bus/pci/devices/a/class", b"0x030200\n"),
                ("sys/bus/pci/devices/a/device", device.as_bytes()),
            ]);
            has_gpu_without_driver(root.path(), chosen)
        };
        let (a100, rtx_pro_6000, t4, gtx_1660) = ("0x20b0\n", "0x2bb1\n", "0x1eb8\n", "0x2184\n");
        assert!(is_visible("dev/nvidia0", a100, None));
        assert!(is_visible("dev/nvidia7", rtx_pro_6000, Some("4,5")));
        assert!(!is_visible("dev/nvidia0", t4, None) && !is_visible("dev/nvidia0", gtx_1660, None));
        assert!(!is_visible("dev/nvidia0", a100, Some("")));
        assert!(!is_visible("dev/nvidia0", a100, Some("-1")));
        assert!(!is_visible("dev/nvidiactl", a100, None));
    }
}
